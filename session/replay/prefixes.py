"""What changed from one request to the next. A provider's cache lasts only up to the first thing that did."""

from collections.abc import Iterator, Sequence

from dawam.session.context.digests import message_content, tool_content
from dawam.session.context.messages import Request, ToolDefinition
from dawam.session.log import items as log
from dawam.session.text import one_line

from .turns import PastTurn


def changes_in_settings(before: Request, after: Request) -> Iterator[str]:
    if (before.provider, before.model) != (after.provider, after.model):
        yield f"the model changed from {before.provider}:{before.model} to {after.provider}:{after.model}"
    if before.effort != after.effort:
        yield f"the effort changed from {before.effort or 'the default'} to {after.effort or 'the default'}"
    if before.output_schema != after.output_schema:
        yield "the output schema changed"


def changes_in_tools(before: Sequence[ToolDefinition], after: Sequence[ToolDefinition]) -> Iterator[str]:
    old, new = ({tool.name: tool_content(tool) for tool in tools} for tools in (before, after))
    yield from (f"the tool {name} was added" for name in new if name not in old)
    yield from (f"the tool {name} was removed" for name in old if name not in new)
    yield from (f"the tool {name} changed" for name in new if old.get(name, new[name]) != new[name])
    if old == new and list(old) != list(new):
        yield "the order of the tools changed"


def changes_in_system(before: str, after: str) -> Iterator[str]:
    if before != after:
        old, new = before.split("\n"), after.split("\n")
        line = common_length(old, new)
        texts = ["\n".join(lines[line:]) for lines in (old, new)]
        start = max(common_length(*texts) - 20, 0)
        was, now = (one_line(("…" if start else "") + text[start:], 70) for text in texts)
        yield f"the system prompt changed at line {line + 1}, from “{was}” to “{now}”"


def changes_in_messages(before: Request, after: Request, earlier: PastTurn, turn: PastTurn) -> Iterator[str]:
    old, new = ([message_content(message) for message in one.messages] for one in (before, after))
    if (kept := common_length(old, new)) < len(old):
        yield f"the messages changed from number {kept + 1} of {len(old)} on{_cause(earlier, turn)}"


def _cause(earlier: PastTurn, turn: PastTurn) -> str:
    if any(isinstance(item, log.Compacted) and item.seq > earlier.turn.seq for item in turn.window):
        return ", because of a compaction"
    if earlier.turn.remedies != turn.turn.remedies:
        return ", because of a remedy"
    reports = [one.ending.report if isinstance(one.ending, log.Responded) else None for one in (earlier, turn)]
    before, after = (report and report.omitted_images for report in reports)
    return ", because old images or PDFs were left out" if after and after != before else ""


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))
