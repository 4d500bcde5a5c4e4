"""Finds the new inputs in a run's request. The request repeats the whole conversation, and only its end is new."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile

from ag_ui import core as ag

from dawam.frontends.web.chats.attachments import content
from dawam.frontends.web.chats.run import as_input
from dawam.frontends.web.request import ApiRequest
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.subagents.protocol import CallStatus
from dawam.session.text import digest

from .parts import neutral, tool_text, warnings_about
from .resuming import ResumeError, decision, reply


def latest_messages(run: ag.RunAgentInput, state: State) -> list[ag.UserMessage]:
    """The user's messages since the last reply. Earlier ones have already been answered, here or by another agent."""
    own = [message for message in run.messages if message.subagent_run_id is None]
    since = list(takewhile(lambda message: not isinstance(message, ag.AssistantMessage), reversed(own)))[::-1]
    latest = [message for message in since if isinstance(message, ag.UserMessage)]
    # A client keeps sending a message that was refused. Skip it unless it is the last, or every later run would fail.
    return [
        one
        for one in latest
        if one is latest[-1] or not (_is_blank(one) or state.inputs.answer(one.id).state == "rejected")
    ]


def _is_blank(message: ag.UserMessage) -> bool:
    if isinstance(message.content, str):
        return not message.content.strip()
    return all(isinstance(part, ag.TextPart) and not part.text.strip() for part in message.content)


async def inputs_of(request: ApiRequest, run: ag.RunAgentInput, state: State, warnings: list[str]) -> list[inbox.Input]:
    """Controls for the calls that are still open, and then the messages that the session has not seen."""
    inputs = [
        as_input(f"ag-ui-{digest(json.dumps([run.run_id, control.model_dump(mode='json')]))}", control)
        for control in _controls(run, state, warnings)
    ]
    for one in latest_messages(run, state):
        if not state.inputs.has_seen(one.id):
            payload: object = one.content
            if not isinstance(one.content, str):
                payload, notes = await content(request, run.thread_id, [neutral(part) for part in one.content])
                warnings += warnings_about(one.id, notes)
            inputs.append(as_input(one.id, payload, [tool.model_dump() for tool in run.tools or ()]))
    return inputs


def _controls(run: ag.RunAgentInput, state: State, warnings: list[str]) -> Iterator[inbox.CallControl]:
    calls = {call.call_id: call for call in calls_of(state)}
    entries: dict[str, ag.ResumeEntry] = {}
    for entry in run.resume or ():
        if not _was_made(entry.interrupt_id, state):
            raise UsageError(f"resume: this thread has had no interrupt {entry.interrupt_id[:80]!r}")
        if entries.setdefault(entry.interrupt_id, entry).model_dump_json() != entry.model_dump_json():
            raise ResumeError(f"resume: {entry.interrupt_id[:80]!r} has two answers that differ")
    for call_id, entry in entries.items():
        waits_for = calls[call_id].waits_for if call_id in calls else None
        if waits_for == "approval":
            yield decision(entry)
        elif waits_for == "question":
            yield reply(entry)
    for message in run.messages:
        if isinstance(message, ag.ToolMessage) and _waits_for_client(calls.get(message.tool_call_id)):
            yield _result(message, tool_text(message, warnings))


def _result(message: ag.ToolMessage, text: str) -> inbox.Complete:
    """A tool that failed may still have returned part of its result, so the error includes that."""
    if not message.error:
        return inbox.Complete(call_id=message.tool_call_id, text=text)
    said = dict.fromkeys(filter(None, [message.error, text]))
    return inbox.Complete(call_id=message.tool_call_id, error="\n".join(said))


def _waits_for_client(call: CallStatus | None) -> bool:
    return call is not None and call.waits_for == "client"


def _was_made(path: str, state: State) -> bool:
    number = re.fullmatch(r"call([0-9]{5,12})(/.+)?", path)
    return number is not None and 0 < int(number[1]) <= state.calls.made
