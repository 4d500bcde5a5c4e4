"""Reading and changing text files: Read, Edit and Write.

Start with `executors.py`. `edit.py` and `write.py` work out a file's new content, and `saving.py` puts it on disk.
`access.py` decides which files a session may reach, and `display.py` what the model is shown of one.
"""
