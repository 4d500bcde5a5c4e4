"""The client, and how it reaches sessions.

`client.py` is the public API. An input is made in `building.py` and delivered by `sending.py`, and `answers/` gets its
answer. `reading/` reads sessions. Every module works on the `Connection` of `connection.py`.
"""
