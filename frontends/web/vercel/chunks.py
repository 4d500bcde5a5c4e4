"""Makes the chunks that bring a client's assistant message up to date.

`ClientMessage` mirrors what the client holds, and sends only the difference from the parts that it should hold. The
SDK groups parts into steps, and the last step is special in two ways:

- Only its parts can be taken back, by `reset-step`. That is needed when a request to the model is retried.
- The SDK's helpers for `sendAutomaticallyWhen` look only there. They send the chat as soon as every call in that step
  has a result or a decision.

Our calls run on while the model takes further turns, so a turn starts a new step only if all calls have ended. When a
stream ends, the calls that wait for the caller get a last step of their own, where no other call can hold them up.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .transcript import Part, has_ended, key_of

Chunks = Iterator[dict[str, Any]]

_NOT_IN_VERSION_6 = {"needs": "version 7 of the package ai. To upgrade, run: npm install ai@7 @ai-sdk/react@4"}
"""A request does not tell the SDK's version. But version 6 quotes a chunk that it does not know in the chat's error."""


class ClientMessage:
    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts: dict[str, Part] = {}
        self._steps: list[list[str]] = []
        """The keys of each step's parts."""
        for part in parts:
            if part.get("type") == "step-start":
                self._steps.append([])
            elif self._steps and (key := key_of(part)) and key not in self.parts:
                self._keep(key, part)
        self._unfinished = {key for key, part in self.parts.items() if part.get("state") == "streaming"}
        """Text that an earlier stream broke off. The client accepts no more deltas for it."""
        self._turn: int | None = None

    def as_list(self) -> list[Part]:
        return [part for step in self._steps for part in ({"type": "step-start"}, *map(self.parts.__getitem__, step))]

    def update(self, wanted: Mapping[str, Part], turns: Mapping[str, int]) -> Chunks:
        if any(self._is_wrong(key, wanted.get(key)) for key in self._last_step):
            yield {"type": "reset-step", **_NOT_IN_VERSION_6}
            self._unfinished -= set(self._last_step)
            while self._last_step:
                del self.parts[self._last_step.pop()]
        for key, part in wanted.items():
            if key not in self.parts:
                is_new_turn, self._turn = turns.get(key) != self._turn, turns.get(key)
                if is_new_turn and all(has_ended(self.parts[one]) for one in self._last_step):
                    yield from self._start_step()
            if self.parts.get(key) is not part:
                yield from self._send(key, part)

    def end(self, asked: Mapping[str, Part]) -> Chunks:
        """Leave no call in the last step but those that wait for the caller, or the SDK may send the chat again."""
        has_calls = any("toolCallId" in self.parts[key] for key in self._last_step)
        if asked or has_calls:
            yield from self._start_step()
        for key, part in asked.items():
            yield from self._send(key, part)

    @property
    def _last_step(self) -> list[str]:
        return self._steps[-1] if self._steps else []

    def _start_step(self) -> Chunks:
        if self._last_step:
            yield {"type": "finish-step"}
        if self._last_step or not self._steps:
            self._steps.append([])
            yield {"type": "start-step"}

    def _is_wrong(self, key: str, wanted: Part | None) -> bool:
        if wanted is None or key in self._unfinished:
            return True
        return not wanted.get("text", "").startswith(str(self.parts[key].get("text", "")))

    def _keep(self, key: str, part: Part) -> None:
        if key not in self.parts:
            self._last_step.append(key)
        self.parts[key] = part

    def _send(self, key: str, part: Part) -> Chunks:
        if not self._steps:
            yield from self._start_step()
        old = self.parts.get(key, {})
        self._keep(key, part)
        if "toolCallId" in part:
            yield from _tool(old, part, is_in_last_step=key in self._last_step)
        elif part["type"] == "file" and not old:
            yield {name: part[name] for name in ("type", "url", "mediaType", "providerMetadata")}
        elif part["type"] == "text" and old.get("state") != "done" and key not in self._unfinished:
            yield from _text(key, old, part)


def _text(key: str, old: Part, part: Part) -> Chunks:
    if not old:
        yield {"type": "text-start", "id": key, "providerMetadata": part["providerMetadata"]}
    if delta := part["text"][len(str(old.get("text", ""))) :]:
        yield {"type": "text-delta", "id": key, "delta": delta}
    if part["state"] == "done":
        yield {"type": "text-end", "id": key}


def _tool(old: Part, part: Part, *, is_in_last_step: bool) -> Chunks:
    call, state = {"toolCallId": part["toolCallId"]}, part["state"]
    # The client looks for this chunk's call only in the last step, and adds a second part if it is not there.
    if not old or (is_in_last_step and old.get("input") != part["input"]):
        fields = {name: part[name] for name in ("input", "providerExecuted")}
        yield {"type": "tool-input-available", "toolName": part["type"].removeprefix("tool-"), **call, **fields}
        old = {"approval": old.get("approval")}

    approval, had = part.get("approval", {}), old.get("approval") or {}
    if state == "approval-requested" and old.get("state") != state:
        fields = {"reason": approval["requestReason"], "approvalDescriptor": approval["descriptor"]}
        yield {"type": "tool-approval-request", "approvalId": approval["id"], **call, **fields}
    elif "approved" in approval and approval["approved"] != had.get("approved"):
        if not had:
            yield {"type": "tool-approval-request", "approvalId": approval["id"], **call}
        fields = {name: value for name, value in approval.items() if name in ("approved", "reason")}
        fields["approvalId"] = had.get("id", approval["id"])
        yield {"type": "tool-approval-response", **_NOT_IN_VERSION_6, **fields}

    outcome: Part = {name: part[name] for name in ("output", "errorText") if name in part}
    if has_ended(part) and any(old.get(name) != part[name] for name in ("state", *outcome)):
        yield {"type": f"tool-{state}", **call, **outcome}
