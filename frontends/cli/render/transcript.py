"""A log item in full, as `dawam log` prints it."""

import json
import time
from typing import assert_never

from dawam.session.budget.spent import Estimate
from dawam.session.context.messages import Usage
from dawam.session.log import items as log
from dawam.session.log.items import Item
from dawam.session.settings.configuration import Configuration

from .formatting import cost

_INDENT = " " * 27
"""An item's further lines are indented to line up with its first line's text."""


def entry(item: Item, *, abandoned: bool = False) -> str:
    mark = "x" if abandoned else " "
    clock = time.strftime("%H:%M:%S", time.localtime(item.at))
    head = f"{item.seq:>5}{mark}{clock}  {item.kind:<10} "
    return (head + _body(item).rstrip().replace("\n", "\n" + _INDENT)).rstrip()


def _body(item: Item) -> str:
    match item:
        case log.Opened():
            day = time.strftime("%Y-%m-%d", time.localtime(item.at))
            settings = _json(item.settings) if item.settings else None
            return _join(f"{day} on the queue {item.task_queue}", settings, _cut_off(item.cut_off))
        case log.Configured():
            summary = _configuration(item.configuration) if item.configuration else "unchanged"
            return "\n".join([summary, *(f"warning: {warning}" for warning in item.warnings or ())])
        case log.Deployed():
            return "the worker has other tools or another default prompt"
        case log.Hooked():
            return ", ".join(item.hooks) or "none"
        case log.ReviewingInput():
            return f"[{item.id}]"
        case log.Reviewed():
            return item.hook
        case log.ReviewingCall() | log.ReviewingOutcome():
            return item.call_id
        case log.Arrived():
            return f"[{item.input.id}] {_json(item.input.model_dump(mode='json', exclude={'id'}, exclude_none=True))}"
        case log.Accepted():
            return _join(f"[{item.id}]", item.after_answers and "waits until earlier inputs are answered")
        case log.Received():
            return f"[{_join(item.id, item.delivery, _image_count(item))}] {item.text}"
        case log.Dequeued():
            return f"[{item.id}]"
        case log.Controlled():
            return _join(f"[{item.id}] {item.control.to_json().decode()}", item.refusal and f"refused: {item.refusal}")
        case log.Crashed() | log.Rejected():
            return f"[{item.id or 'no id'}] {item.reason}"
        case log.Note() | log.Recovery():
            return item.text
        case log.Turn():
            compaction = item.compaction and f"compaction, caused by {item.compaction}"
            remedies = f"remedies {item.remedies.to_json().decode()}" if item.remedies else None
            return _join(str(item.number), compaction, item.model, remedies)
        case log.Checking():
            return "the reply, against the output schema"
        case log.Trial():
            return _body(item.compaction)
        case log.Responded():
            head = _join(item.model, _usage(item.usage), cost(item.cost), item.stop and f"stopped by {item.stop}")
            head = _join(head, _attempts(item.attempts), _cut_off(item.cut_off))
            calls = [f"{call.id} {call.name} {call.arguments}" for call in item.calls or ()]
            return "\n".join(filter(None, [head, _report(item.report), item.text, *calls]))
        case log.Compacted():
            head = _join(f"keeps from {item.keep_from}", _usage(item.usage), cost(item.cost) if item.cost else None)
            head = _join(head, _cut_off(item.cut_off))
            return "\n".join(filter(None, [head, item.failure and f"omitted, since {item.failure}", item.summary]))
        case log.Aborted():
            head = _join(item.cause, _attempts(item.attempts), _cut_off(item.cut_off), item.message)
            return f"{head}\n{item.text} [cut off]" if item.text else head
        case log.Translated():
            return _call(item)
        case log.OperationChanged():
            return _join(f"{item.call_id} {item.state}", item.id, item.host and f"now on the host {item.host}")
        case log.Cancelling():
            return _join(item.call_id, item.reason)
        case log.Waiting():
            limit = None if item.wait.seconds is None else f"{item.wait.seconds:.10g} s"
            return _join(f"{item.call_id} {item.wait.on}", item.wait.what, limit)
        case log.Granted():
            return _join(item.call_id, item.refusal and f"refused: {item.refusal}")
        case log.Reserved():
            return f"the budget has room for the requests {', '.join(item.requests)}"
        case log.Spawned():
            return _join(item.call_id, item.session)
        case log.Heard():
            bulletin = item.bulletin
            calls = [f"{call.call_id} {call.tool} ({call.waits_for})" for call in bulletin.calls or ()]
            totals = f"turns {bulletin.turns}", f"tokens {bulletin.spent.tokens:,}"
            return _join(bulletin.call_id, *totals, bulletin.doing, *calls)
        case log.Bound():
            if parent := item.parent:
                return _join(f"started by {parent.call_id} of {parent.session}", parent.agent, _json(item.bounds))
            return _json(item.bounds)
        case log.ReplyOwed():
            return f"[{item.id}] to {item.to.workflow_id}, as the signal {item.to.signal}"
        case log.Replied():
            return _join(f"[{item.id}] to {item.to.workflow_id}", item.failure and f"not delivered: {item.failure}")
        case log.Resulted():
            images = [f"image {image.name}" for image in item.images or ()]
            files = [f"file {file.name}" for file in item.files or ()]
            files += [f"instructions {file.path}" for file in item.instructions if file.text]
            return _join(f"{item.call_id} {item.tool}", item.is_error and "error", *images, *files) + f"\n{item.text}"
        case log.Previewed():
            return f"{item.call_id} would make this change\n{item.diff.text}"
        case log.Backgrounded():
            return item.call_id
        case log.Exited():
            return _join(item.call_id, item.is_error and "error") + f"\n{item.text}"
        case log.Answered():
            return _join(f"[{', '.join(item.inputs)}] {item.state}", None if item.state == "answered" else item.text)
        case log.Forked():
            return f"at {item.point.seq}" + (f" of {item.parent}" if item.parent else "")
        case log.Closed():
            return item.reason
        case _:
            assert_never(item)


def _configuration(configuration: Configuration) -> str:
    tools = ", ".join(tool.name for tool in configuration.tools) or "no tools"
    window = f"window {configuration.context_window:,}"
    overrides = f"overrides {', '.join(configuration.overrides)}" if configuration.overrides else None
    return _join(configuration.model, configuration.workspace, tools, window, overrides)


def _call(item: log.Translated) -> str:
    head = f"{item.call_id} {item.tool}"
    operations = [f"{one.type} v{one.version} {one.id}" for one in item.operations or ()]
    if item.arguments is not None:
        return _join(head, f"the approver changed it to {item.arguments}", *operations)
    if not item.held:
        return _join(head, item.error, *operations)
    held = "held for approval to run outside the sandbox" if item.unsandboxed else "held for approval"
    return _join(head, item.error, *operations, held, item.why_held)


def _report(report: log.Report | None) -> str | None:
    if report is None:
        return None
    return "context: " + _join(
        f"compacted through {report.compacted_through}" if report.compacted_through else None,
        f"omitted through {report.omitted_through}" if report.omitted_through else None,
        f"truncated {', '.join(map(str, report.truncated))}" if report.truncated else None,
        f"omitted images {', '.join(report.omitted_images)}" if report.omitted_images else None,
    )


def _image_count(item: Item) -> str | None:
    count = len(log.images_of(item))
    return f"{count} image{'' if count == 1 else 's'}" if count else None


def _attempts(count: int | None) -> str | None:
    return f"{count} attempts" if count else None


def _cut_off(estimate: Estimate | None) -> str | None:
    if estimate is None:
        return None
    price = f" and {cost(estimate.cost)}" if estimate.cost else ""
    return f"what was cut off is counted as {estimate.tokens:,} tokens{price}"


def _usage(usage: Usage | None) -> str | None:
    if usage is None:
        return None
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out"


def _join(*parts: str | None) -> str:
    """Parts that are None or empty are left out, so a caller can pass `condition and "text"`."""
    return " · ".join(filter(None, parts))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
