"""Serving a session from this machine. Nothing here prints, reads a terminal or knows of flags.

A front end calls `target.find_target`, `Target.prepare` and `Target.send_first`. Then it either serves the session
itself, with `foreground.Foreground`, or leaves that to a process that outlives it, with `background.keep_served`.
`approval_card` says what front ends show of a held call.
"""
