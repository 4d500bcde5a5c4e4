"""Converts a log to a trajectory in Harbor's Agent Trajectory Interchange Format (ATIF).

The steps are in the order in which the model saw things, as in `session/context/conversation.py`, and not in the log's
order. So a call that is still open when the next turn starts has a placeholder as its result. Its real result comes in
a later step, which names the call in `extra`, because ATIF lets `source_call_id` name only a call of the same step.

Each field is picked by name. No record is copied whole, because settings and operations hold the `context`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from dawam.session.context.conversation import RUNNING, WAITING
from dawam.session.context.messages import Image, ToolDefinition, Usage
from dawam.session.log import items as log
from dawam.session.log.calls import LoggedCall, LoggedCalls
from dawam.session.log.forks import current_branch, own_items
from dawam.session.log.items import Item
from dawam.session.settings.configuration import Configuration
from dawam.session.state import State
from dawam.session.subagents.protocol import child_id
from dawam.session.text import parse_arguments

Json = dict[str, Any]

_NOTE_ON_TOTALS = (
    "Totals are all that the session spent, so they include subagents, compactions and abandoned branches. The cost "
    "includes an estimate for each request that was cut off."
)


@dataclass
class AtifExport:
    logs: Mapping[str, Sequence[Item]]
    """The whole log of a session, and of each of its descendants."""
    version: str
    image_folder: PurePath | None = None
    """ATIF refers to an image by its path. With no folder, images are only named."""
    images: dict[str, Image] = field(default_factory=dict)
    """The images in the trajectories that have been made so far, by file name."""

    def trajectory(self, session: str) -> Json | None:
        """The session's current branch. Returns None if it has no step yet, since ATIF requires one."""
        items = self.logs.get(session)
        if not items:
            return None
        state, branch = State.of(items), current_branch(items)
        builder = _StepBuilder(self, session, LoggedCalls.of(branch), first_own_seq=own_items(items)[0].seq)
        for item in branch:
            builder.read(item)
        builder.flush()
        if not builder.steps:
            return None
        agent = _without_none(
            name="dawam",
            version=self.version,
            model_name=state.configuration.model if state.configuration else None,
            tool_definitions=[_definition(tool) for tool in builder.tools.values()] or None,
            extra={"agent": state.tree.parent.agent} if state.tree.parent and state.tree.parent.agent else None,
        )
        spent = state.budget.spent
        totals = _without_none(
            total_prompt_tokens=spent.input_tokens,
            total_completion_tokens=spent.output_tokens,
            total_cached_tokens=spent.cache_read_tokens,
            total_cost_usd=spent.cost,
            total_steps=len(builder.steps),
            extra={"estimated_tokens": spent.estimated_tokens} if spent.estimated_tokens else None,
        )
        return _without_none(
            schema_version="ATIF-v1.8",
            session_id=session,
            trajectory_id=session,
            agent=agent,
            steps=[{"step_id": number, **step} for number, step in enumerate(builder.steps, 1)],
            notes=_NOTE_ON_TOTALS,
            final_metrics=totals,
            subagent_trajectories=list(builder.children.values()) or None,
        )

    def content(self, text: str, images: Sequence[Image]) -> str | list[Json]:
        """A message's content. With no folder it is just the text, which already names the images."""
        named = {f"{PurePath(image.blob).name}.{image.media_type.removeprefix('image/')}": image for image in images}
        self.images |= named
        if not (named and self.image_folder):
            return text
        sources = [{"media_type": one.media_type, "path": str(self.image_folder / name)} for name, one in named.items()]
        return [{"type": "text", "text": text}, *({"type": "image", "source": source} for source in sources)]


class _StepBuilder:
    """Makes the steps of one session.

    The model sees what happens during a turn, or after it, only when the next turn begins. So the steps for those
    events are kept back until then, and `flush` adds them.
    """

    def __init__(self, export: AtifExport, session: str, calls: LoggedCalls, *, first_own_seq: int) -> None:
        self.steps: list[Json] = []
        self.tools: dict[str, ToolDefinition] = {}
        self.children: dict[str, Json] = {}
        """The subagents' trajectories, by the id of the call that started each."""
        self._export = export
        self._session = session
        self._calls = calls
        self._first_own_seq = first_own_seq
        """Earlier items were copied from the session that this one was forked from."""
        self._configuration: Configuration | None = None
        self._system: str | None = None
        self._inputs: set[str] = set()
        self._results: dict[str, Json | None] = {}
        """The results of the last step's calls, until the next turn. A call with no result yet has None."""
        self._pending_steps: list[Json] = []

    def read(self, item: Item) -> None:
        match item:
            case log.Configured(configuration=configuration) if configuration:
                self._configuration = configuration
            case log.Turn(compaction=None):
                self._begin_turn(item)
            case log.Responded():
                self._respond(item)
            case log.Resulted() if item.call_id in self._results:
                self._results[item.call_id] = self._result(item)
            case log.Resulted():
                self._add_late_result(
                    item, f"{'Error from' if item.is_error else 'Result of'} {item.tool} call {item.call_id}"
                )
            case log.Exited():
                self._add_late_result(item, f"The background command {item.call_id} has ended")
            case log.Received(delivery="queue"):
                pass  # Only older logs have this. The input joins the conversation with a `dequeued` item.
            case log.Received() | log.Dequeued():
                self._inputs.add(item.id)
                message = self._export.content(item.text, log.images_of(item))
                self._pending_steps.append(self._step(item, "user", message, input_id=item.id))
            case log.Note():
                self._pending_steps.append(self._step(item, "system", item.text, cause=item.cause))
            case log.Crashed():
                self._pending_steps.append(self._step(item, "system", item.reason))
            case log.Compacted():
                self._compact(item)
            case log.Answered(state="failed" | "limit" | "stopped") if self._inputs.intersection(item.inputs):
                self._pending_steps.append(self._step(item, "system", item.text, state=item.state))
            case log.Forked():
                message = f"Forked from {item.parent or 'this session'} at item {item.point.seq}"
                self._pending_steps.append(self._step(item, "system", message))

    def flush(self) -> None:
        results = []
        for call_id, result in self._results.items():
            fields = (result or {}) | self._subagent_reference(call_id)
            if fields:
                results.append({"source_call_id": call_id, **fields})
        if results:
            self.steps[-1]["observation"] = {"results": results}
        self.steps += self._pending_steps
        self._results, self._pending_steps = {}, []

    def _begin_turn(self, turn: log.Turn) -> None:
        waits = turn.waits or {}
        for call_id, awaits in waits.items():
            if call_id not in self._results:
                self._pending_steps.append(self._step(turn, "system", f"{call_id} {awaits or 'no longer waits'}."))
        for call_id in [call_id for call_id, result in self._results.items() if not result]:
            text = (WAITING if call_id in waits else RUNNING).format(call_id=call_id, awaits=waits.get(call_id))
            self._results[call_id] = {"content": text, "extra": {"placeholder": True}}
        if configuration := self._configuration:
            self.tools |= {tool.name: tool for tool in configuration.tools}
            if configuration.system != self._system:
                self._system = configuration.system
                self._pending_steps.insert(0, self._step(turn, "system", self._system, kind="prompt", timed=False))
        self.flush()

    def _respond(self, item: log.Responded) -> None:
        calls = {call.id: _tool_call(self._calls[call.id]) for call in item.calls or ()}
        step = self._step(item, "agent", item.text or "", stop=item.stop) | _without_none(
            model_name=item.model,
            reasoning_effort=self._configuration.settings.effort if self._configuration else None,
            tool_calls=list(calls.values()) or None,
            metrics=self._metrics(item, item.usage, item.cost),
            llm_call_count=1,
        )
        self.steps.append(step)
        self._results = dict.fromkeys(calls)

    def _compact(self, item: log.Compacted) -> None:
        step = self._step(
            item,
            "system",
            f"Earlier steps were left out: {item.failure}" if item.failure else "Earlier steps were compacted",
            context_management={"type": "compaction", "boundary": "replace"},
            kept_from_seq=item.keep_from,
            metrics=self._metrics(item, item.usage, item.cost),  # ATIF allows the field itself on agents' steps only.
        )
        if item.summary:
            step["observation"] = {"results": [{"content": item.summary}]}
        self._pending_steps.append(step)

    def _add_late_result(self, item: log.Resulted | log.Exited, heading: str) -> None:
        result = self._result(item, call_id=item.call_id)
        self._pending_steps.append(self._step(item, "system", heading) | {"observation": {"results": [result]}})

    def _result(self, item: log.Resulted | log.Exited, call_id: str | None = None) -> Json:
        content = self._export.content(item.text, log.images_of(item))
        return _without_none(content=content, extra=_without_none(call_id=call_id, is_error=item.is_error) or None)

    def _subagent_reference(self, call_id: str) -> Json:
        child = child_id(self._session, call_id)
        if not (trajectory := self._export.trajectory(child)):
            return {}
        self.children[call_id] = trajectory
        return {"subagent_trajectory_ref": [{"trajectory_id": child, "session_id": child}]}

    def _step(self, item: Item, source: str, message: str | list[Json], *, timed: bool = True, **extra: Any) -> Json:
        return _without_none(
            timestamp=datetime.fromtimestamp(item.at, UTC).isoformat(timespec="milliseconds") if timed else None,
            source=source,
            message=message,
            is_copied_context=item.seq < self._first_own_seq or None,
            extra={"seq": item.seq, "kind": item.kind} | _without_none(**extra),
        )

    def _metrics(self, item: Item, usage: Usage | None, cost: float | None) -> Json | None:
        """A step that a fork copied from another session has no metrics, since that session paid for it."""
        if not usage or item.seq < self._first_own_seq:
            return None
        return _without_none(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            cached_tokens=usage.cache_read_tokens,
            cost_usd=cost,
            extra={"cache_write_tokens": usage.cache_write_tokens} if usage.cache_write_tokens else None,
        )


def _definition(tool: ToolDefinition) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _tool_call(call: LoggedCall) -> Json:
    fields = {"tool_call_id": call.id, "function_name": call.tool, "arguments": _arguments(call.model_arguments)}
    if call.amended_arguments is not None:
        fields["extra"] = {"approved_arguments": _arguments(call.amended_arguments)}
    return fields


def _arguments(written: str) -> Json:
    """ATIF requires an object. Anything else is wrapped in one, in the same way as in requests to providers."""
    try:
        return parse_arguments(written)
    except ValueError:
        return {"invalid_arguments": written}


def _without_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
