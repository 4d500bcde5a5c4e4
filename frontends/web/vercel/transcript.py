"""Turns a log into the AI SDK's messages. Each of the user's messages is followed by one reply, which has many parts.

Every part has a key that comes from the log and that the client keeps: a tool call's id, or else a field of the part's
`providerMetadata`. So any server can tell what a client lacks. A part is never changed in place, but is replaced.
"""

import json
import math
import re
from bisect import bisect, insort
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dawam import Live
from dawam.frontends.web.chats.run import cut_off_text
from dawam.session.context.messages import Image
from dawam.session.files import StoredFile
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.text import digest, parse_json

Part = dict[str, Any]

REPLY_PREFIX = "dawam-"
_NESTING = 8
_VERSION_SUFFIX = re.compile(r"(~edit\d+)?(~files[0-9a-f]{16})?$")


def version_id(message: str, edits: int, files: Sequence[str]) -> str:
    """An edited message keeps its id in the client, but an input's id is used only once. So an edit gets a suffix.

    So do a message's files, given as URLs. Otherwise an edit that changes only a file's bytes would look like a retry.
    """
    edit = f"~edit{edits}" if edits else ""
    return f"{message}{edit}~files{digest(json.dumps(files))}" if files else message + edit


def message_id(input_id: str) -> str:
    return _VERSION_SUFFIX.sub("", input_id)


def path_of(tool_call_id: str) -> str:
    """The path of the call that a part stands for. See `handlers._asked` for what may follow it in the id."""
    return tool_call_id.partition("@")[0]


def asked_at(approval_id: str) -> int:
    """The seq that the log had when this approval was asked for, which ends its id."""
    seq = re.search(r"@([0-9]{1,12})$", approval_id)
    return int(seq[1]) if seq else 0


def key_of(part: Part) -> str | None:
    match part:
        case {"toolCallId": str(key)} | {"providerMetadata": {"dawam": {"key": str(key)}}}:
            return key
    return None


def as_value(text: str) -> Any:
    """The object or array that a text holds as JSON, or else the text. Components read a tool's fields from these."""
    with suppress(ValueError):
        value = parse_json(text)
        # The client posts the value back, nested in a request that must still be readable.
        written = json.dumps(value)
        parse_json("[" * _NESTING + written + "]" * _NESTING)
        # The SDK refuses a whole chunk if it has such a key.
        if isinstance(value, dict | list) and not re.search(r'"(__proto__|prototype)":', written):
            return value
    return text


@dataclass
class Exchange:
    """One of the user's messages, and where its reply lies in the log."""

    id: str
    """The client's id for the message."""
    message: log.Received
    awaited: str
    """The input whose answer ends the reply: the message, or the latest `continue` after it."""
    end: int | None = None
    """The seq of the first message that came after that answer."""


class Transcript:
    def __init__(self, path: str, branch: Iterable[log.Item]) -> None:
        """`path` is that of the session's routes, and `branch` has the items of its current branch."""
        self.exchanges: dict[str, Exchange] = {}
        self.parts: dict[str, Part] = {}
        self.turns: dict[str, int] = {}
        """The seq of the turn that each part belongs to, by the part's key."""
        self.decided: dict[str, int] = {}
        """The seq of the latest approval or denial of each call, by its path."""
        self._keys: list[str] = []
        """Those of `parts`, in the order of their turns."""
        self._path = path
        self._open: list[Exchange] = []
        self._answered: set[str] = set()
        self._turn: log.Turn | None = None
        for item in branch:
            self.apply(item)

    @property
    def latest(self) -> Exchange | None:
        return next(reversed(self.exchanges.values()), None)

    def reply(self, exchange: Exchange) -> dict[str, Part]:
        """Messages that are sent while one is being worked on share its later turns, so their replies overlap."""
        return self.between(exchange.message.seq, exchange.end)

    def between(self, start: int, end: int | None) -> dict[str, Part]:
        """The parts of the turns that began between two seqs."""
        first, last = (bisect(self._keys, seq, key=self.turns.__getitem__) for seq in (start, end or math.inf))
        return {key: self.parts[key] for key in self._keys[first:last]}

    def user_parts(self, item: log.Received) -> list[Part]:
        files = [*self._files(item, "images"), *self._files(item, "files")]
        # An input's text has a line for each attachment, which the client shows by itself.
        marks = {f"[{kind}: {part['filename']}]" for part in files for kind in ("Image", "File")}
        text = "\n".join(line for line in log.as_typed(item).split("\n") if line not in marks)
        return [*files, {"type": "text", "text": text}] if text else files

    def live(self, live: Live) -> None:
        if self._turn and self._turn.number == live.turn and not live.has_gap:
            self._text(self._turn, live.text, "streaming")

    def apply(self, item: log.Item) -> None:
        match item:
            case log.Received():
                for earlier in self._open:
                    earlier.end = item.seq if earlier.awaited in self._answered else None
                exchange = self.exchanges[message_id(item.id)] = Exchange(message_id(item.id), item, item.id)
                self._open = [*(earlier for earlier in self._open if not earlier.end), exchange]
            case log.Controlled(control=inbox.Continue(), refusal=None) if self.latest:
                self.latest.awaited = item.id
            case log.Answered():
                self._answered.update(item.inputs)
            case log.Turn():
                self._turn = None if item.compaction else item
            case log.Responded():
                turn, self._turn = self._turn or item, None
                self._text(turn, item.text or "", "done")
                for call in item.calls or ():
                    self._add(turn.seq, tool_part(call.name, call.id, as_value(call.arguments.strip() or "{}")))
            case log.Aborted() if self._turn:
                streamed = self.parts.get(str(self._turn.seq), {}).get("text", "")
                self._text(self._turn, cut_off_text(item, streamed), "done")
                self._turn = None
            case log.Controlled(control=inbox.Approve() | inbox.Deny() as decision, refusal=None):
                self.decided[decision.call_id] = item.seq
                approval = {"id": decision.call_id, "approved": isinstance(decision, inbox.Approve)}
                reason = {"reason": decision.reason} if decision.reason else {}
                self._change(decision.call_id, state="approval-responded", approval=approval | reason)
            case log.Translated(arguments=str(arguments)):
                self._change(item.call_id, input=as_value(arguments))
            case log.Cancelling() if not has_ended(self.parts.get(item.call_id, {})):
                # The stream of a stopped reply ends before the call's result comes.
                self._change(item.call_id, state="output-error", errorText="The call was cancelled.")
            case log.Resulted() if item.call_id in self.parts:
                self._result(item)

    def _result(self, item: log.Resulted) -> None:
        part = {key: value for key, value in self.parts[item.call_id].items() if key not in ("output", "errorText")}
        if part.get("approval", {}).get("approved") is False:
            part["state"] = "output-denied"
        elif item.is_error:
            part |= {"state": "output-error", "errorText": item.text}
        else:
            part |= {"state": "output-available", "output": as_value(item.text)}
        for one in (part, *self._files(item, "files")):
            self._add(self.turns[item.call_id], one)

    def _files(self, item: log.Item, route: str) -> list[Part]:
        stored: Sequence[StoredFile | Image] = log.files_of(item) if route == "files" else log.images_of(item)
        # A chunk has no field for a file's name, so the metadata has it too.
        return [
            {
                "type": "file",
                "url": f"{self._path}/{route}/{item.seq}/{index}",
                "mediaType": one.media_type,
                "filename": one.name,
                "providerMetadata": {"dawam": {"key": f"{item.seq}/{index}", "filename": one.name}},
            }
            for index, one in enumerate(stored)
        ]

    def _text(self, turn: log.Item, text: str, state: str) -> None:
        key = str(turn.seq)
        if text:
            self._add(
                turn.seq, {"type": "text", "text": text, "state": state, "providerMetadata": {"dawam": {"key": key}}}
            )
        elif key in self.parts:
            self._keys.remove(key)
            del self.parts[key], self.turns[key]

    def _add(self, turn: int, part: Part) -> None:
        key = str(key_of(part))
        is_new = key not in self.parts
        self.parts[key], self.turns[key] = part, turn
        if is_new:
            insort(self._keys, key, key=self.turns.__getitem__)

    def _change(self, call_id: str, **fields: Any) -> None:
        if call_id in self.parts:
            self.parts[call_id] = self.parts[call_id] | fields


def tool_part(tool: str, key: str, arguments: Any) -> Part:
    """`providerExecuted` keeps the client from running the call, and from sending the chat again once it has ended."""
    return {
        "type": f"tool-{tool}",
        "toolCallId": key,
        "state": "input-available",
        "input": arguments,
        "providerExecuted": True,
    }


def has_ended(part: Part) -> bool:
    """Text and files count as ended."""
    return "toolCallId" not in part or str(part.get("state")).startswith("output-")
