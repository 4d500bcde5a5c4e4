"""`Client`, and the code by which it reaches sessions.

client.py      The public API. Start here.
connection.py  The `Connection` to Temporal and the blob store, which the other modules work with.
building.py    Building an input from a caller's arguments.
sending.py     Delivering an input.
files.py       Uploading and downloading files.
answers/       Getting an input's answer.
reading/       Reading, following and finding sessions.
schedules.py   Sessions' schedules. `cron.py` translates their cron expressions.
copying.py     Forking, exporting and importing. `compat.py` covers sessions of the first release.
removing.py    Removing a session tree.
each.py        Working through many sessions, a few at a time.
presence.py    Whether a live worker polls a task queue.
"""
