"""The `dawam` command.

`commands/` declares each command's arguments, and `arguments/` reads them. The work is done in `run.py`, `chat/`,
`sessions/`, `service/` and `demo/`, and drawn by `render/`.
"""
