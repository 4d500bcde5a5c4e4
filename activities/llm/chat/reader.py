"""Reading a Chat Completions stream."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from dawam.activities.llm.call_ids import storable_id
from dawam.activities.llm.failures import classify
from dawam.activities.llm.wire import (
    Json,
    Reader,
    count,
    is_object,
    join,
    join_arguments,
    openai_usage,
    present,
    sendable,
    string,
)
from dawam.activities.llm.wordings import FAILED_FINISHES, FINISHES
from dawam.session.context.messages import Reply, ToolCall, Usage

from .thought import split_thought


@dataclass
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Any = None

    def is_whole(self) -> bool:
        return any(self.arguments) and is_object(join_arguments(self.arguments))

    def awaits(self, name: str, arguments: str) -> bool:
        """Whether this call has only the placeholder `{}` so far, and the fragment holds its real arguments."""
        could_be_next_call = not self.id and is_object(arguments)
        return name == self.name and join_arguments(self.arguments) == "{}" and not could_be_next_call


class ChatReader(Reader):
    def __init__(self, counts_reasoning_apart: bool) -> None:
        self._counts_reasoning_apart = counts_reasoning_apart
        self._text: list[str] = []
        self._reasoning_content: list[str] = []
        self._reasoning: list[str] = []
        self._details: list[Json] = []
        self._calls: list[_Call] = []
        self._calls_at: defaultdict[int | None, list[_Call]] = defaultdict(list)
        self._refused = False
        self._finish = ""
        self._usage: Json = {}

    def feed(self, event: Json) -> str:
        self._usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        if not event.get("choices"):
            return ""
        choice = event["choices"][0]
        if choice.get("error"):
            raise classify(choice)
        self._finish = string(choice.get("finish_reason")).lower() or self._finish
        if self._finish.rpartition(" ")[2] in FAILED_FINISHES:
            raise classify(f"the provider gave up on the response: {self._finish}")

        delta = choice.get("delta") or {}
        self._reasoning_content.append(string(delta.get("reasoning_content")))
        if isinstance(delta.get("reasoning"), str):
            self._reasoning.append(delta["reasoning"])
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for fragment in delta.get("tool_calls") or ():
            self._add_call(fragment)
        content, refusal = delta.get("content"), string(delta.get("refusal"))
        if isinstance(content, list):  # Mistral sends a list of parts, which includes its thinking.
            content = "".join(part["text"] for part in content if part["type"] == "text")
        self._refused |= bool(refusal)
        self._text.append(string(content) + refusal)
        return self._text[-1]

    def _add_detail(self, detail: Json) -> None:
        """Merge the fragments of one reasoning text, since its signature is valid only for the whole text."""
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        last = self._details[-1] if self._details else {}
        same = all(detail.get(name) in (None, last.get(name)) for name in ("type", "index", "id"))
        if key and same and not last.get("signature"):
            last |= present(**detail) | {key: join((string(last.get(key)), string(detail.get(key))))}
        else:
            self._details.append(detail)

    def _add_call(self, fragment: Json) -> None:
        """Add a fragment to the call that it continues, or begin a new call.

        Servers omit and repeat both `index` and `id`, so neither alone identifies a call. A fragment that names a tool
        begins a new call if it has another id, or if it cannot continue a call whose arguments are complete.
        """
        function = fragment.get("function") or {}
        call_id = str(fragment.get("id") or "")
        name = string(function.get("name"))
        arguments = function.get("arguments")
        arguments = json.dumps(arguments) if isinstance(arguments, dict) else string(arguments)
        peers = self._calls_at[fragment.get("index")]
        candidates = [peer for peer in peers if call_id and peer.id == call_id] or peers
        call = candidates[-1] if candidates else None

        if call and name and call.name:
            if call_id and call.id and call_id != call.id:
                call = None
            elif (name != call.name or arguments.lstrip().startswith("{")) and call.is_whole():
                if call_id and (name, arguments) == (call.name, join_arguments(call.arguments)):
                    return  # The server has repeated the whole call, which must not run twice.
                if not call.awaits(name, arguments):
                    call = None
        if call is None:
            if not (call_id or name or arguments):
                return
            call = _Call(call_id)
            peers.append(call)
            self._calls.append(call)
        if name != call.name:
            call.name += name
        call.id = call.id or call_id
        call.arguments.append(arguments)
        call.extra_content = fragment.get("extra_content") or call.extra_content

    def reply(self) -> Reply | None:
        # Some servers give no finish reason and others no [DONE]. Either marks the end.
        if not (self._finish or self.ended):
            return None
        text = join(self._text)
        stop = "refusal" if self._refused else FINISHES.get(self._finish.partition(":")[0], "end")
        if stop == "end" and not (text or self._calls) and self._finish != "stop":
            return None
        if not self._finish and any(any(call.arguments) and not call.is_whole() for call in self._calls):
            return None
        # A server that fills `reasoning` beside another of these fields only repeats itself there.
        reasoning = present(reasoning_content=join(self._reasoning_content), reasoning_details=self._details)
        reasoning = reasoning or present(reasoning=join(self._reasoning))
        thought, text = split_thought(text, may_be_open=not reasoning)
        ids, extras = [storable_id(call.id) for call in self._calls], [call.extra_content for call in self._calls]
        replay = reasoning | present(thought=thought)
        if any(ids):
            replay["ids"] = ids
        if any(extras):
            replay["extra_content"] = extras
        calls = tuple(ToolCall(name=call.name, arguments=join_arguments(call.arguments)) for call in self._calls)
        return Reply(text=text, calls=calls, stop=stop, usage=self._counted(), replay=sendable(replay))

    def _counted(self) -> Usage | None:
        usage = openai_usage(self._usage, "prompt_tokens", "completion_tokens")
        if usage and self._counts_reasoning_apart:
            written = (count(self._usage.get("total_tokens")) or 0) - usage.input_tokens
            return usage.model_copy(update={"output_tokens": max(written, usage.output_tokens)})
        return usage
