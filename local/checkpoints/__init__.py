"""Snapshots of a workspace, which people know as checkpoints.

A snapshot lists each file, link and folder with its mode and the id of its content, and git keeps the content. Git is
never asked to add or check out a file: it would convert line ends, lose modes and empty folders, and stop at nested
repositories. So `scan.py` reads the files and `restore.py` writes them, and neither ever follows a link.

`taking.py` takes one just before an input is sent, and `recording.py` asks for one on each side of every call that may
write. `attribution.py` holds them against the log, and says which changes are the task's to take back.
"""
