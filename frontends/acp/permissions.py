"""Asks the editor for permission to run the held calls of a session and its descendants."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

from acp import Client, RequestError, schema

from dawam.local.approval_card import DiffWait, always_rules
from dawam.local.attached import AttachedSession
from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.inputs.admission import already_decided, earlier_decision
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.subagents.protocol import CallStatus

from .updates import Updates, card, notice


class Permissions:
    """Sends a permission request for each held call, and passes the editor's decision to the session.

    If a request gets no decision, its call stays held, until `ask_again` repeats it or another front end decides.

    An editor keeps showing a request after its call has been decided elsewhere. So the reply is still awaited, in
    order to tell the user that it changed nothing.
    """

    def __init__(
        self,
        editor: Client,
        attached: AttachedSession,
        updates: Updates,
        send: Callable[[inbox.Control], Awaitable[object]],
    ) -> None:
        self._editor = editor
        self._attached = attached
        self._updates = updates
        self._send = send
        self._asked: dict[str, asyncio.Task[bool]] = {}
        self._unanswered: set[asyncio.Task[bool]] = set()
        self._state = State()
        self._diff_wait = DiffWait(lambda: self.ask_about_new(self._state))

    def close(self) -> None:
        self._diff_wait.close()
        for task in self._unanswered:
            task.cancel()

    def ask_about_new(self, state: State) -> None:
        """Ask about each held call that has not been asked about yet."""
        self._state, calls = state, calls_of(state)
        held = {call.call_id: call for call in calls if call.waits_for == "approval"}
        self._asked = {call_id: task for call_id, task in self._asked.items() if call_id in held}
        # The editor is asked in the order of the calls, so one that waits for its diff holds back the rest.
        too_soon = [call_id for call_id, call in held.items() if self._diff_wait.holds_back(call)]
        for call_id, call in held.items():
            if call_id in too_soon:
                break
            if call_id not in self._asked:
                self._asked[call_id] = task = asyncio.create_task(self._ask(call))
                self._unanswered.add(task)
                task.add_done_callback(self._unanswered.discard)

    def ask_again(self, state: State) -> None:
        """Repeat each request that ended without a decision."""
        self._asked = {call_id: task for call_id, task in self._asked.items() if not task.done() or task.result()}
        self.ask_about_new(state)

    async def _ask(self, call: CallStatus) -> bool:
        """Returns whether a decision was sent to the session."""
        with suppress(ConnectionError):
            try:
                if decision := await self._decision(call):
                    await self._send(decision)
                    return True
            except (DawamError, RequestError, ValueError) as error:
                await self._editor.session_update(self._attached.session, notice(f"{call.call_id} is held: {error}"))
        return False

    async def _decision(self, call: CallStatus) -> inbox.Control | None:
        written = await self._arguments(call)
        if not self._is_open(call):
            return None
        fields = card(
            call, self._updates.describe(call.call_id, call.tool, written, unsandboxed=bool(call.unsandboxed))
        )
        kept_rules = self._attached.target.kept_rules
        options = [schema.PermissionOption(option_id="allow", name="Allow", kind="allow_once")]
        if call.always:
            name = f"Always allow {always_rules(call)}"
            options.append(schema.PermissionOption(option_id="always", name=name, kind="allow_always"))
            if kept_rules:
                name = f"{name} in this workspace"
                options.append(schema.PermissionOption(option_id="keep", name=name, kind="allow_always"))
        options.append(schema.PermissionOption(option_id="deny", name="Deny", kind="reject_once"))
        if call.session:
            await self._editor.session_update(self._attached.session, schema.ToolCallStart(**fields, status="pending"))
        reply = await self._editor.request_permission(self._attached.session, schema.ToolCallUpdate(**fields), options)
        if not isinstance(reply.outcome, schema.AllowedOutcome):
            return None
        if not self._is_open(call):
            first = earlier_decision(self._state, call.call_id)
            why = already_decided(call.call_id, first) if first else f"that request for {call.call_id} has ended"
            await self._editor.session_update(self._attached.session, notice(f"Your answer changed nothing: {why}"))
            return None
        choice = reply.outcome.option_id
        is_allowed = choice in ("allow", "always", "keep")
        if choice == "keep" and kept_rules and call.always:
            kept_rules.add(call.always)
        if call.session:
            # A descendant's result is in another log, so this row shows only the decision.
            row = schema.ToolCallProgress(tool_call_id=call.call_id, status="completed" if is_allowed else "failed")
            await self._editor.session_update(self._attached.session, row)
        if is_allowed:
            return inbox.Approve(call_id=call.call_id, always=choice != "allow" or None)
        return inbox.Deny(call_id=call.call_id)

    def _is_open(self, call: CallStatus) -> bool:
        """Whether the call is still held, and the current task is the one that asks about it."""
        return self._asked.get(call.call_id) is asyncio.current_task()

    async def _arguments(self, call: CallStatus) -> str:
        if call.call_id in self._updates.arguments:
            return self._updates.arguments[call.call_id]
        if call.arguments is not None:
            return json.dumps(call.arguments, ensure_ascii=False)
        session, own_id = call.session or self._attached.session, call.call_id.rpartition("/")[2]
        written, _ = await self._attached.look_up_call(session, own_id)
        if written is None:
            raise DawamError(f"its arguments are not in the log of {session!r}")
        return written
