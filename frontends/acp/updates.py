"""A session's items and live text, as ACP's updates. There is no I/O here."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, Literal

from acp import schema

from dawam.local import approval_card
from dawam.local.approval_card import UNSANDBOXED_MARK, visible
from dawam.session.calls.files_read import FileUse
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.state import State
from dawam.session.status import Status
from dawam.session.subagents.protocol import CallStatus
from dawam.session.text import one_line, parse_arguments, preview, shorten
from dawam.store.live import Live

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.UsageUpdate
)
_Kind = Literal["read", "edit", "execute", "think", "other"]

_KINDS: dict[str, _Kind] = {
    **dict.fromkeys(("Read", "ViewImage", "SkillUse", "BashOutput"), "read"),
    **dict.fromkeys(("Edit", "Write"), "edit"),
    **dict.fromkeys(("Bash", "BashInput"), "execute"),
    "Agent": "think",
}
_SHOWN_CHARACTERS = 30_000
_CUT_OFF = "\n\n[Cut off]\n\n"


class Updates:
    def __init__(self, workspace: str) -> None:
        self.own: set[str] = set()
        """The inputs that the editor has sent, and so shows by itself."""
        self.arguments: dict[str, str] = {}
        """Those of each open call."""
        self.stop: str | None = None
        """Why the latest turn's reply ended early, if it did."""
        self._workspace = workspace
        self._live = Live()
        self._streamed = ""
        self._gap = ""
        """An editor joins all the text between two calls or prompts, so a reply that follows another needs this."""
        self._passed_down: set[str] = set()
        """The editor's controls for calls of subagents, whose refusal comes later."""
        self._drops_prompt = False

    def of_item(self, item: log.Item) -> Iterator[Update]:
        match item:
            case log.Configured(configuration=configuration):
                self._workspace = configuration.workspace if configuration else self._workspace
                yield from map(notice, item.warnings or ())
            case log.Received(text=text) | log.Controlled(control=inbox.Complete(text=str(text)), refusal=None):
                self._gap = ""
                if item.id not in self.own:
                    yield schema.UserMessageChunk(content=_text(text), message_id=item.id)
            case log.Controlled(refusal=str(refusal)) if item.id in self.own:
                yield notice(refusal)
            case log.Controlled(control=inbox.ForkAt(), refusal=None):
                self._drops_prompt = item.id in self.own
            case log.Controlled(under_way=True) if item.id in self.own:
                self._passed_down.add(item.id)
            case log.Answered(state="rejected") if self._passed_down.intersection(item.inputs):
                yield notice(item.text)
            case log.Controlled(control=inbox.Approve(call_id=call_id), refusal=None) if call_id in self.arguments:
                yield schema.ToolCallProgress(tool_call_id=call_id, status="in_progress")
            case log.Turn():
                self._streamed, self.stop = "", None
            case log.Responded():
                self.arguments |= {call.id: call.arguments for call in item.calls or ()}
                yield from self._say(item.text or "")
                self._gap, self.stop = "" if item.calls or item.stop else "\n\n", item.stop
            case log.Aborted() if item.text or self._streamed:
                yield from self._say(item.text or "")
                yield saying(_CUT_OFF)
            case log.Translated():
                self.arguments[item.call_id] = item.arguments or self.arguments[item.call_id]
                facts = self.describe(item.call_id, item.tool, self.arguments[item.call_id])
                facts["status"] = "pending" if item.held else "in_progress"
                yield (schema.ToolCallProgress if item.arguments else schema.ToolCallStart)(**facts)
            case log.Heard(bulletin=bulletin) if bulletin.doing and bulletin.call_id in self.arguments:
                yield _showing(bulletin.call_id, bulletin.doing)
            case log.Resulted():
                update = _showing(item.call_id, item.text, "failed" if item.is_error else "completed")
                diff = self._diff(item.tool, _parsed(self.arguments.pop(item.call_id, "")), item.file)
                yield update.model_copy(update={"content": [diff]}) if diff and not item.is_error else update
            case log.Exited():
                yield _showing(item.call_id, item.text)
            case log.Recovery() | log.Answered(state="limit"):
                yield notice(item.text)
            case log.Answered(state="failed") if self.stop or self.own.isdisjoint(item.inputs):
                yield notice(item.text)
            case log.Forked() if self._drops_prompt:
                yield notice("This prompt is dropped. The model will not see it again.")
            case log.Forked():
                yield notice(f"The session went back to item {item.point.seq}. The model has forgotten what followed.")

    def of_halt(self) -> Iterator[Update]:
        for call_id in self.arguments:
            yield schema.ToolCallProgress(tool_call_id=call_id, status="failed")

    def of_live(self, live: Live) -> Iterator[Update]:
        last, self._live = self._live, live
        if live.error and live.retry_at != last.retry_at:
            yield notice(f"{live.error}. Trying again.")
        # The response will bring the text that was missed.
        if live.text and not live.has_gap:
            yield from self._say(live.text)
        for call_id, text in (live.output or {}).items():
            if text != (last.output or {}).get(call_id):
                yield _showing(call_id, text)

    def describe(self, call_id: str, tool: str, written: str, *, unsandboxed: bool = False) -> dict[str, Any]:
        """The fields that every form of a tool call has."""
        arguments, what = _parsed(written), preview(written)
        facts: dict[str, Any] = {"tool_call_id": call_id, "kind": _KINDS.get(tool, "other"), "raw_input": arguments}
        match tool, arguments:
            case "Bash", {"unsandboxed": True}:
                unsandboxed = True
            case (("Read" | "ViewImage" | "Edit" | "Write"), {"path": str(name)}):
                what, facts["locations"] = one_line(name, 200), [schema.ToolCallLocation(path=self._path(name))]
        if diff := self._diff(tool, arguments, None):
            facts["content"] = [diff]
        return facts | {"title": visible(f"{tool}: {UNSANDBOXED_MARK} {what}" if unsandboxed else f"{tool}: {what}")}

    def _diff(
        self, tool: str, arguments: Mapping[str, Any], file: FileUse | None
    ) -> schema.FileEditToolCallContent | None:
        """A diff with no old text tells an editor that the file is new, which only a `Write`'s result can know."""
        match tool, arguments:
            case "Edit", {"path": str(name), "old": str(old), "new": str(new)}:
                return schema.FileEditToolCallContent(path=self._path(name), old_text=old, new_text=new)
            case "Write", {"path": str(name), "content": str(new)} if file and file.changed:
                if file.before is None or file.replaced is not None:
                    return schema.FileEditToolCallContent(path=self._path(name), old_text=file.replaced, new_text=new)
        return None

    def _path(self, name: str) -> str:
        return str(PurePath(self._workspace, name))

    def _say(self, text: str) -> Iterator[Update]:
        """An editor cannot take text back, so a reply that begins anew after a failure follows what it has."""
        if self._streamed.startswith(text):
            return
        more = text.removeprefix(self._streamed) if text.startswith(self._streamed) else _CUT_OFF + text
        more, self._streamed, self._gap = self._gap + more, text, ""
        yield saying(more)


def _parsed(written: str) -> dict[str, Any]:
    try:
        return parse_arguments(written)
    except ValueError:
        return {}


def saying(text: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=_text(text))


def notice(text: str) -> schema.AgentMessageChunk:
    return saying(f"\n\n{_fenced(text)}\n\n")


def usage(state: State) -> Iterator[Update]:
    if state.configuration:
        dollars = Status.of(state).usage.cost
        cost = None if dollars is None else schema.Cost(amount=dollars, currency="USD")
        yield schema.UsageUpdate(used=state.context.tokens, size=state.configuration.context_window, cost=cost)


def card(call: CallStatus, facts: Mapping[str, Any]) -> dict[str, Any]:
    """A held call's fields, from those that `describe` gave. A person must see all that they approve."""
    content: list[schema.ContentToolCallContent | schema.FileEditToolCallContent] = []
    diff, path = approval_card.diff_rows(call), facts["locations"][0].path if "locations" in facts else None
    if call.unsandboxed:
        content.append(schema.ContentToolCallContent(content=_text(approval_card.UNSANDBOXED)))
    # An editor's own view of a diff has no place for a note, such as that the line ends change, or a spelt-out path.
    if approval_card.diff_says_all(call) and path and path == visible(path) and not diff[-1].startswith("\\"):
        content += _hunks(path, "\n".join(diff))
    elif rows := [*approval_card.argument_rows(call, facts["raw_input"], "its input"), *diff]:
        content.append(schema.ContentToolCallContent(content=_text(_fenced("\n".join(rows)))))
    return {**facts, "content": content}


def _hunks(path: str, diff: str) -> Iterator[schema.FileEditToolCallContent]:
    """ACP takes no unified diff, so each hunk becomes its text before and after."""
    header, *hunks = re.split(r"\n@@.*", diff)
    for hunk in hunks:
        old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*\n)", f"{hunk}\n")) for sign in "-+")
        is_new_file = header.startswith("--- /dev/null\n")
        yield schema.FileEditToolCallContent(path=path, old_text=None if is_new_file else old, new_text=new)


def _showing(call_id: str, text: str, status: Literal["completed", "failed"] | None = None) -> schema.ToolCallProgress:
    content = schema.ContentToolCallContent(content=_text(_fenced(shorten(text, _SHOWN_CHARACTERS))))
    return schema.ToolCallProgress(tool_call_id=call_id, status=status, content=[content])


def _fenced(text: str) -> str:
    """Editors read text as Markdown. No run of backticks inside is long enough to end this fence."""
    fence = "`" * (max(map(len, re.findall("`+", f"``\n{text}"))) + 1)
    return f"{fence}\n{text}\n{fence}"


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)
