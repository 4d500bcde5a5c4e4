"""A script that does what the prompt says, so that one provider serves a whole scenario of commands."""

from .provider import Fail, Say, bash

WAIT = "touch started; until [ -e go ]; do sleep 0.05; done; echo built-$((6*7))"
"""A command that runs until the test makes the file `go`."""


def obedient(seen):
    """Obeys `say TEXT`, `bash COMMAND`, `stall TEXT` and `fail TEXT`. Anything else it repeats."""
    last = seen.new[-1]
    verb, _, rest = last.text.partition(" ") if last.role == "user" else ("", "", "")
    match verb:
        case "say":
            return Say(rest)
        case "bash":
            return Say(calls=[bash(rest)])
        case "stall":
            return Say(rest, stall=True)
        case "fail":
            return Fail(400, rest)
    return Say("Heard: " + " ".join(message.text for message in seen.new))
