"""`dawam request`."""

import json as json_module
from pathlib import Path

from dawam.backtests.recordings import request_in_export, source_of
from dawam.client.client import Client, PastRequest
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.text import note, out
from dawam.session.errors import UsageError


async def show(session: str, turn: int | None, subagent: str | None, *, json: bool) -> None:
    if isinstance(source := source_of(session), Path):
        request = await request_in_export(source, subagent, turn)
    elif subagent:
        raise UsageError("--subagent is only for an export. Otherwise give the subagent's id in place of its parent's")
    else:
        request = await Client(await connect_quietly()).request(session, turn)
    if json:
        out(json_module.dumps(request.shown().model_dump(mode="json") | {"body": request.body}, ensure_ascii=False))
        if request.differs:
            note("This is not what was sent. See `notes`.")
    else:
        out("\n".join(_lines(request)))


def _lines(request: PastRequest) -> list[str]:
    shown = request.shown()
    facts = [f"{shown.session}, turn {shown.turn} of {shown.turns}", shown.model]
    if usage := shown.usage:
        facts.append(f"{usage.input_tokens:,} tokens, {usage.cache_read_tokens or 0:,} of them from the cache")
    settings = shown.model_dump(include={"effort", "max_output_tokens"}, exclude_none=True)
    facts += [f"{name} {value}" for name, value in settings.items()]
    lines = [" · ".join(facts), *(f"! {text}" for text in shown.notes), *_section("system", shown.system)]
    for tool in shown.tools:
        lines += _section(f"tool {tool.name}", tool.description, json_module.dumps(tool.parameters, ensure_ascii=False))
    for number, message in enumerate(shown.messages, 1):
        role = f"{'error from' if message.is_error else 'result of'} {message.call_id}" if message.call_id else None
        calls = (f"{call.id} {call.name} {call.arguments}" for call in message.calls)
        attached = (f"[attached: {name}]" for name in message.attachments)
        lines += _section(f"{number}. {role or message.role}", message.text, *calls, *attached)
    return lines


def _section(heading: str, *texts: str) -> list[str]:
    """The text is indented, so that no line of it can be mistaken for a heading."""
    return ["", heading, *(f"  {line}" for text in texts if text for line in text.split("\n"))]
