"""Blob stores, which hold what is too large or must last too long for Temporal's history.

base.py        The `BlobStore` protocol, the store in a local folder, and content addressing.
s3.py          The store in an S3 bucket. aws.py finds its credentials.
encryption.py  Encryption at rest, for any store.
codec.py       The data converter, which moves large payloads from history into the store.
files.py       Files of any size, as chunks.
disk.py        Writing files so that they survive a power cut.
room.py        Waiting while a disk is full.
"""
