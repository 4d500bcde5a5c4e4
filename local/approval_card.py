"""What a person is shown of a held call, in the terminal, an editor or an AG-UI client. The page has its own code.

The worker makes the diff of an Edit or Write a moment after the call is held, so a front end waits for it before it
asks. If no worker gives the diff in time, the card shows the call's arguments instead.
"""

import asyncio
import json
import re
import unicodedata
from collections.abc import Callable, Mapping

from dawam.session.subagents.protocol import CallStatus

UNSANDBOXED = (
    "This would run outside the sandbox, with full access to the files, keys and network of the user who runs Dawam."
)
UNSANDBOXED_MARK = "(unsandboxed)"
"""Goes before the command where calls are listed."""
DIFF_SECONDS = 10
_NO_DIFF_YET = "[No diff: no worker has given one yet]"
_NOT_PLAIN = re.compile(r"[^\n\t -~]")
_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Co", "Cs", "Zl", "Zp", "Zs")
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8\U000e0000-\U000e0fff]"
)
"""Letters, marks and symbols that are drawn as nothing, or as a blank."""


class DiffWait:
    """Limits the wait for each call's diff. `on_timeout` is called when a wait runs out."""

    def __init__(self, on_timeout: Callable[[], object]) -> None:
        self._on_timeout = on_timeout
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._timed_out: set[str] = set()

    def holds_back(self, call: CallStatus) -> bool:
        """Whether it is too soon to ask about the call. The wait begins the first time that this is called."""
        if not (call.diff and call.diff.state == "pending"):
            return False
        if call.call_id not in self._timers:
            self._timers[call.call_id] = asyncio.get_running_loop().call_later(DIFF_SECONDS, self._end, call.call_id)
        return call.call_id not in self._timed_out

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _end(self, call_id: str) -> None:
        self._timed_out.add(call_id)
        self._on_timeout()


def diff_says_all(call: CallStatus) -> bool:
    """Whether the diff alone shows what the call does. A diff with no changed line, as of an empty file, does not."""
    return call.diff is not None and call.diff.state == "whole" and "\n@@" in call.diff.text


def reason_rows(call: CallStatus) -> list[str]:
    """Why a hook holds the call. The reason may quote the model, so it is made as safe as an argument."""
    return [_argument(f"Held because: {call.detail}")] if call.detail else []


def argument_rows(call: CallStatus, arguments: Mapping[str, object] | None, where: str) -> list[str]:
    """Each argument in full, unless the diff is enough. Without `arguments`, a preview and `where` to find them."""
    if diff_says_all(call):
        return []
    if arguments is None:
        return [visible(f"{call.preview} (whole in: {where})")]
    return [
        _argument(f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
        for name, value in arguments.items()
    ]


def _argument(row: str) -> str:
    """Format an argument so that it cannot mislead.

    Long runs of blanks are collapsed, since they would push the rest out of sight. Later lines are indented, so that
    none can pass for another argument.
    """
    row = re.sub(r"[ \t]{80,}", lambda blanks: f" [{len(blanks[0])} blanks] ", visible(row))
    row = re.sub(r"\n((?:[ \t]*\n){5,})", lambda lines: f"\n[{len(lines[1].splitlines())} blank lines]\n", row)
    return re.sub(r"\n(?=.)", "\n  ", row)


def always_rules(call: CallStatus) -> str:
    return visible(", ".join(call.always or ())).replace("\n", "\\n")


def diff_rows(call: CallStatus) -> list[str]:
    return visible(call.diff.text or _NO_DIFF_YET).split("\n") if call.diff else []


def visible(text: str) -> str:
    """Escape the characters that hide or reorder text, so that the user sees exactly what they approve."""

    def escaped(match: re.Match[str]) -> str:
        is_hidden = unicodedata.category(match[0]) in _INVISIBLE_CATEGORIES or _INVISIBLE.match(match[0])
        return json.dumps(match[0])[1:-1] if is_hidden else match[0]

    return _NOT_PLAIN.sub(escaped, text)
