"""The activities that keep a session's log.

    journal.py    Open, Register, Record, Seal and Rewind. Start here: it explains where a log is kept.
    opening.py    What Open carries over from earlier runs, besides their items.
    resending.py  The signals that Open sends for a run that was terminated.
    heads.py      Writing a session's head, and the checks that keep a late write from doing harm.
    windows.py    The cached part of each log from which requests to the model are built.
    prefetch.py   The Prefetch activity, which reads from the store what a step needs to know about its inputs.
    restores.py   Recovering when the store was restored from a backup.
    common.py     Helpers for all of these.

`dawam.store.log` has the stored formats, and reads logs back.
"""
