"""Converts a session's items and live text into the updates that ACP sends to an editor. There is no I/O here."""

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
from dawam.session.log.calls import LoggedCalls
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
    | schema.CurrentModeUpdate
    | schema.AvailableCommandsUpdate
    | schema.SessionInfoUpdate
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
        """The ids of the inputs that this editor sent. It shows their text itself."""
        self.stop: str | None = None
        """Why the latest turn's reply ended early, if it did."""
        self._workspace = workspace
        self._calls = LoggedCalls()
        self._live = Live()
        self._streamed = ""
        """The text of the current turn's reply that the editor has been sent."""
        self._separator = ""
        """Goes before the next reply. An editor joins all the text between two calls or prompts into one message."""
        self._passed_down: set[str] = set()
        """The ids of this editor's controls for subagents' calls. A refusal of one comes later, as its answer."""
        self._is_own_fork = False
        """Whether this editor's connection asked for the latest fork, which it does only to drop a refused prompt."""

    @property
    def arguments(self) -> dict[str, str]:
        """The arguments of each open call, by its id."""
        return {call.id: call.arguments for call in self._calls if call.is_open}

    def of_item(self, item: log.Item) -> Iterator[Update]:
        self._calls.apply(item)
        match item:
            case log.Configured(configuration=configuration):
                self._workspace = configuration.workspace if configuration else self._workspace
                yield from map(notice, item.warnings or ())
            case (
                log.Received(typed=str(text))
                | log.Received(text=text)
                | log.Controlled(control=inbox.Complete(text=str(text)), refusal=None)
            ):
                self._separator = ""
                if item.id not in self.own:
                    yield schema.UserMessageChunk(content=_text(text), message_id=item.id)
            case log.Controlled(refusal=str(refusal)) if item.id in self.own:
                yield notice(refusal)
            case log.Controlled(control=inbox.ForkAt(), refusal=None):
                self._is_own_fork = item.id in self.own
            case log.Controlled(under_way=True) if item.id in self.own:
                self._passed_down.add(item.id)
            case log.Answered(state="rejected") if self._passed_down.intersection(item.inputs):
                yield notice(item.text)
            case log.Controlled(control=inbox.Approve(call_id=call_id), refusal=None) if self._is_open(call_id):
                yield schema.ToolCallProgress(tool_call_id=call_id, status="in_progress")
            case log.Turn():
                self._streamed, self.stop = "", None
            case log.Responded():
                yield from self._say(item.text or "")
                self.stop = item.stop
                self._separator = "" if item.calls or item.stop else "\n\n"
            case log.Aborted() if item.text or self._streamed:
                yield from self._say(item.text or "")
                yield agent_text(_CUT_OFF)
            case log.Translated():
                yield self._of_call(item)
            case log.Heard(bulletin=bulletin) if bulletin.doing and self._is_open(bulletin.call_id):
                yield _output_update(bulletin.call_id, bulletin.doing)
            case log.Resulted():
                yield self._of_result(item)
                yield from (notice(file.warning) for file in item.instructions if file.warning)
            case log.Exited():
                yield _output_update(item.call_id, item.text)
            case log.Recovery() | log.Answered(state="limit"):
                yield notice(item.text)
            case log.Answered(state="failed") if self.stop or self.own.isdisjoint(item.inputs):
                yield notice(item.text)
            case log.Forked() if self._is_own_fork:
                yield notice("This prompt is dropped. The model will not see it again.")
            case log.Forked():
                yield notice("The conversation was taken back to an earlier point. The model has forgotten the rest.")

    def _of_call(self, item: log.Translated) -> Update:
        fields = self.describe(item.call_id, item.tool, self._calls[item.call_id].arguments)
        fields["status"] = "pending" if item.held else "in_progress"
        if item.arguments:
            # An approver has changed a call that the editor already shows.
            return schema.ToolCallProgress(**fields)
        return schema.ToolCallStart(**fields)

    def _of_result(self, item: log.Resulted) -> Update:
        if item.is_error:
            return _output_update(item.call_id, item.text, "failed")
        if diff := self._diff(item.tool, _parsed(self._calls[item.call_id].arguments), item.file):
            return schema.ToolCallProgress(tool_call_id=item.call_id, status="completed", content=[diff])
        return _output_update(item.call_id, item.text, "completed")

    def _is_open(self, call_id: str) -> bool:
        call = self._calls.get(call_id)
        return call is not None and call.is_open

    def of_halt(self) -> Iterator[Update]:
        """The session's workflow has failed or was terminated, so its open calls are shown as failed."""
        for call_id in self.arguments:
            yield schema.ToolCallProgress(tool_call_id=call_id, status="failed")

    def of_live(self, live: Live) -> Iterator[Update]:
        last, self._live = self._live, live
        if live.error and live.retry_at != last.retry_at:
            yield notice(f"{live.error}. Trying again.")
        if live.notice and live.notice != last.notice:
            yield notice(f"{live.notice}.")
        # If part of the text was missed, wait for the response, which has all of it.
        if live.text and not live.has_gap:
            yield from self._say(live.text)
        for call_id, text in (live.output or {}).items():
            if text != (last.output or {}).get(call_id):
                yield _output_update(call_id, text)

    def describe(self, call_id: str, tool: str, written: str, *, unsandboxed: bool = False) -> dict[str, Any]:
        """The fields that ACP's start, progress and permission request for a call have in common."""
        arguments, what = _parsed(written), preview(written)
        fields: dict[str, Any] = {"tool_call_id": call_id, "kind": _KINDS.get(tool, "other"), "raw_input": arguments}
        match tool, arguments:
            case "Bash", {"unsandboxed": True}:
                unsandboxed = True
            case (("Read" | "ViewImage" | "Edit" | "Write"), {"path": str(name)}):
                what, fields["locations"] = one_line(name, 200), [schema.ToolCallLocation(path=self._path(name))]
        if diff := self._diff(tool, arguments, None):
            fields["content"] = [diff]
        if unsandboxed:
            what = f"{UNSANDBOXED_MARK} {what}"
        return fields | {"title": visible(f"{tool}: {what}")}

    def _diff(
        self, tool: str, arguments: Mapping[str, Any], file: FileUse | None
    ) -> schema.FileEditToolCallContent | None:
        """An editor takes a diff with no old text for a new file. So a `Write` has no diff until its result is in."""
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
        """Send the part of the reply so far that the editor lacks.

        An editor cannot remove text. If a retry starts the reply again, the old text is marked as cut off.
        """
        if self._streamed.startswith(text):
            return
        more = text.removeprefix(self._streamed) if text.startswith(self._streamed) else _CUT_OFF + text
        update = agent_text(self._separator + more)
        self._streamed, self._separator = text, ""
        yield update


def _parsed(written: str) -> dict[str, Any]:
    try:
        return parse_arguments(written)
    except ValueError:
        return {}


def agent_text(text: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=_text(text))


def notice(text: str) -> schema.AgentMessageChunk:
    return agent_text(f"\n\n{_fenced(text)}\n\n")


def usage(state: State) -> Iterator[Update]:
    if state.configuration:
        dollars = Status.of(state).usage.cost
        cost = None if dollars is None else schema.Cost(amount=dollars, currency="USD")
        yield schema.UsageUpdate(used=state.context.tokens, size=state.configuration.context_window, cost=cost)


def commands(skills: Mapping[str, str]) -> Iterator[Update]:
    """`skills` has the description of each skill that a person may call, by name."""
    if skills:
        arguments = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint="arguments, if any"))
        available = [schema.AvailableCommand(name=name, description=skills[name], input=arguments) for name in skills]
        yield schema.AvailableCommandsUpdate(available_commands=available)


def card(call: CallStatus, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a permission request: those from `describe`, with all that the person is asked to approve."""
    content: list[schema.ContentToolCallContent | schema.FileEditToolCallContent] = []
    diff = approval_card.diff_rows(call)
    path = fields["locations"][0].path if "locations" in fields else None
    for reason in approval_card.reason_rows(call):
        content.append(schema.ContentToolCallContent(content=_text(_fenced(reason))))
    if call.unsandboxed:
        content.append(schema.ContentToolCallContent(content=_text(approval_card.UNSANDBOXED)))
    # An editor's diff view cannot show a note, such as that line endings change, or hidden characters in a path.
    # A diff that needs either is sent as text.
    if approval_card.diff_says_all(call) and path and path == visible(path) and not diff[-1].startswith("\\"):
        content += _hunks(path, "\n".join(diff))
    elif rows := [*approval_card.argument_rows(call, fields["raw_input"], "its input"), *diff]:
        content.append(schema.ContentToolCallContent(content=_text(_fenced("\n".join(rows)))))
    return {**fields, "content": content}


def _hunks(path: str, diff: str) -> Iterator[schema.FileEditToolCallContent]:
    """ACP has no unified diffs, so each hunk is sent as its text before and after the change."""
    header, *hunks = re.split(r"\n@@.*", diff)
    for hunk in hunks:
        old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*\n)", f"{hunk}\n")) for sign in "-+")
        is_new_file = header.startswith("--- /dev/null\n")
        yield schema.FileEditToolCallContent(path=path, old_text=None if is_new_file else old, new_text=new)


def _output_update(
    call_id: str, text: str, status: Literal["completed", "failed"] | None = None
) -> schema.ToolCallProgress:
    content = schema.ContentToolCallContent(content=_text(_fenced(shorten(text, _SHOWN_CHARACTERS))))
    return schema.ToolCallProgress(tool_call_id=call_id, status=status, content=[content])


def _fenced(text: str) -> str:
    """Editors read text as Markdown, so put it in a code fence that is longer than any run of backticks in it."""
    fence = "`" * (max(map(len, re.findall("`+", f"``\n{text}"))) + 1)
    return f"{fence}\n{text}\n{fence}"


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)
