"""The commands and keys of `chat`, as `/help` lists them."""

from collections.abc import Mapping

from dawam.frontends.cli.text import Line
from dawam.session.text import one_line

from . import permissions, rewind

COMMANDS = {
    "/approve": ("[CALL]", "let a held call run (or type y)"),
    "/deny": ("[CALL] [REASON]", "refuse it (or type n)"),
    "/answer": ("CALL TEXT", "answer a question other than the first, or end a call that waits"),
    "/say": ("TEXT", "send a message while a call is held or a question is open"),
    "/attach": ("[PATH]", "upload a file with your next message. With no path, drop the attached files"),
    "/cancel": ("CALL", "cancel one call"),
    "/continue": ("", "carry on after a failure, limit or fork"),
    "/model": ("[PROVIDER:NAME|WORD]", "list models, or change the model"),
    "/effort": ("LEVEL", "change how hard it thinks"),
    "/show": ("[CALL]", "show a held call, or all of a result (Ctrl-O: the last)"),
    "/status": ("", "show the session's model, tools, rules and cost"),
    "/clear": ("", "begin a new conversation, with the same settings"),
    "/compact": ("", "summarize earlier turns"),
    **permissions.COMMANDS,
    **rewind.COMMANDS,
    "/detach": ("", "leave, and let the work go on (or Ctrl-D)"),
    "/help": ("", "show this"),
}
"""The arguments of each command, and what it does."""
_KEYS = {
    "!COMMAND": "run it yourself. The model sees its output with your next message",
    "@PATH": "attach a file or an image. Tab picks among the paths that match",
    "Ctrl-S": "send now, cutting off the model's request",
    "Esc": "cancel the request and all calls, except commands in the background",
    "Ctrl-J, Alt-Enter": "begin a new line",
}


def help_lines(skills: Mapping[str, str]) -> list[Line]:
    rows = {f"{name} {arguments}": does for name, (arguments, does) in COMMANDS.items()}
    rows |= {name: one_line(does) for name, does in skills.items()}
    return [Line(does, "dim", label=f"{usage:<29} ") for usage, does in (rows | _KEYS).items()]
