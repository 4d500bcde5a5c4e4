"""Where sessions are kept, and how they are read back. Both workers and clients use this package.

blobs/      Blob stores, encryption, and the codec for Temporal's payloads.
log/        A session's log: its sealed segments, its part in Temporal's histories, and reading both as one.
live/       The live channel, for the text of a request or command that is still running.
cache.py    An LRU cache for values of different sizes.
locks.py    File locks.
"""
