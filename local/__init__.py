"""Working with sessions from this machine, for any front end. Nothing here prints or reads a terminal.

A front end that follows a session calls `target.find_target` and `Target.prepare`, and does all else through
`attached.AttachedSession`. A command that does one thing and ends uses `Client`, or else a function of `actions/`.
"""
