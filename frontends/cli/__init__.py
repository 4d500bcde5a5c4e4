"""The `dawam` command.

main.py       the entry point
commands/     each command's arguments and help
arguments/    shared options, the flags of settings, and the message to send

run.py        `dawam run`
chat/         `dawam chat`
sessions/     the short commands, such as `send`, `approve`, `log` and `undo`
service/      `dawam worker`, `serve` and `doctor`
demo/         `dawam demo`

starting.py   from the flags of `run`, `chat` and `acp` to a session
render/       what the terminal shows of a session
text.py       safe printing, and exit codes
quiet.py      keeps Python's logs off the user's terminal
telemetry/    a worker's logs, metrics and traces
"""
