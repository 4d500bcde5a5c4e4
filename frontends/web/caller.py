"""The client as one caller may use it. Each route asks here before it reads or writes a session.

A descendant is judged by the root of its tree. Its id proves nothing, since anyone may name a session `a/call00001`, so
the root is found by what each log says of its parent.
"""

import inspect
import secrets
from collections.abc import Mapping
from typing import Any

from dawam.client.client import Client
from dawam.session.errors import UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.settings.fields import OWN_FOLDERS, Settings, SettingsPatch
from dawam.session.settings.restrictions import BASH
from dawam.session.subagents.protocol import CallStatus, check_session_id, root_id
from dawam.session.summary import Summary

from .access import Access, Choice, RefusalError

NO_SESSION = "there is no such session"
"""The same for a session that is absent and for one that is another's."""


class Caller:
    def __init__(self, client: Client, access: Access) -> None:
        self.client = client
        self.access = access

    async def require_seen(self, session: str, *, may_be_absent: bool = False) -> None:
        check_session_id(session)
        if not await self._sees(session, may_be_absent=may_be_absent):
            raise RefusalError(404, NO_SESSION)

    async def lists(self, summary: Summary) -> bool:
        """Of a summary that was found by the caller's labels."""
        if summary.parent:
            return await self._sees(summary.session)
        return self.access.sessions is None or await _chosen(self.access.sessions, summary.session)

    async def admit(self, session: str, message: inbox.Input) -> dict[str, Any] | None:
        """The signal for a caller's input, or None if the session has it already. Nothing is sent yet."""
        await self.require_written(session, may_be_absent=isinstance(message, inbox.ExternalInput))
        signal = self.access.admit(message)
        # By the time of delivery, a session may have been started, or a run's other inputs sent.
        await self.client.check(signal)
        match message.payload:
            case inbox.ForkAt(settings=settings):
                signal["payload"]["settings"] = await self._keeping_labels(session, settings or {}) or None
            case inbox.Approve(call_id=path) as approval if "unsandboxed" not in self.access.grants:
                held = (await self.client.status(session)).pending_approvals
                if any(call.call_id == path and _leaves_sandbox(call, approval) for call in held):
                    self.access.require("unsandboxed")
            case inbox.Complete(call_id=path) if "result" not in self.access.grants:
                if not self.may_answer(await self._call(session, path)):
                    # Its first delivery may have ended the call.
                    if (await self.client.answer(session, message.id)).state != "unknown":
                        return None
                    raise RefusalError(403, f"{path[:80]!r} is no open question, and this caller may not use result")
        return signal

    async def deliver(self, session: str, signal: dict[str, Any], *, is_new: bool = False) -> None:
        """Send what `admit` gave. With `is_new`, it must be the input that starts the session, or a retry of that."""
        if signal["type"] == "external-input" and ((opening := self._opening()) or is_new):
            # Two callers may both have found the id free. Only one's labels start it, and the other is refused here.
            is_own = await self.client.create(session, Settings.model_validate(opening), input_id=signal["id"])
            await self.require_seen(session)
            if is_new and not is_own and (await self.client.answer(session, signal["id"])).state == "unknown":
                raise RefusalError(409, "that name is taken")
        await self.client.deliver(session, signal)

    async def fork(self, session: str, at: int, new: str, settings: SettingsPatch) -> None:
        await self.require_written(session, may_be_absent=False)
        self.access.require("fork")
        await self.require_written(new, may_be_absent=True)
        patch = await self._keeping_labels(session, settings)
        await self.client.fork(session, at, new=new, settings=Settings.model_validate(patch))

    def may_answer(self, call: CallStatus | None) -> bool:
        """Whether the call waits for what any writer may give it. One that is yet to wait might wait for anything."""
        if call and call.waits_for == "client":
            return "client_tools" in self.access.grants
        return call is not None and call.waits_for == "question"

    def _opening(self) -> SettingsPatch:
        """What a session gets that this caller starts. One who may choose any folder keeps the worker's."""
        labels = {"labels": dict(self.access.labels)} if self.access.labels else {}
        if "workspace" in self.access.grants:
            return labels
        # Not named after the session, whose id may be another caller's once it has been removed.
        return labels | {"workspace": f"{OWN_FOLDERS}/{secrets.token_hex(12)}"}

    async def _keeping_labels(self, session: str, settings: SettingsPatch) -> SettingsPatch:
        """A fork goes back to the labels of its point, which may be none, or an earlier owner's."""
        patch = self.access.settings(settings)
        if self.access.labels and "labels" not in patch:
            return patch | {"labels": await self.client.labels(session) | dict(self.access.labels)}
        return patch

    async def _call(self, session: str, path: str) -> CallStatus | None:
        """A descendant is asked itself, since its parent hears of its calls a moment later."""
        call_id, _, below = path.partition("/")
        call = next((one for one in (await self.client.status(session)).running_calls if one.call_id == call_id), None)
        if not below:
            return call
        return await self._call(call.child, below) if call and call.child else None

    async def require_written(self, session: str, *, may_be_absent: bool) -> None:
        await self.require_seen(session, may_be_absent=may_be_absent)
        root = await self._root(session)
        if not await _chosen(self.access.write, root):
            raise RefusalError(403, "this caller may not write to this session")
        if root != session and "descendants" not in self.access.grants:
            raise RefusalError(403, f"this is a subagent's id. Send to {root!r}, and name its calls by their paths")
        # A session under such an id would keep the real child from starting.
        if root != session and await self._labels(session) is None:
            raise RefusalError(
                400, "an id that ends as a subagent's does, in /call and a number, cannot start a session"
            )

    async def _sees(self, session: str, *, may_be_absent: bool = False) -> bool:
        access = self.access
        if access.sessions is True and not access.labels:
            return True
        try:
            root = await self._root(session)
            if access.sessions is not None and not await _chosen(access.sessions, root):
                return False
            labels: Mapping[str, str] | None = await self._labels(root) if access.labels else {}
        except UsageError:
            # The id is that of another of the application's workflows, of which a caller must not learn.
            return False
        return may_be_absent if labels is None else access.labels.items() <= labels.items()

    async def _labels(self, session: str) -> dict[str, str] | None:
        try:
            return await self.client.labels(session)
        except UnknownSessionError:
            return None

    async def _root(self, session: str) -> str:
        while root_id(session) != session:
            try:
                status = await self.client.status(session)
            except UnknownSessionError:
                status = None
            if not (status and status.seq):
                # It has no log to show yet. A stream asks again when it has.
                return root_id(session)
            if status.parent is None:
                break
            session = status.parent
        return session


def _leaves_sandbox(call: CallStatus, approval: inbox.Approve) -> bool:
    """As far as the status tells. The session checks it again, on the call that would really run."""
    changes = approval.arguments or {}
    if call.tool.startswith(BASH) and changes.get("unsandboxed"):
        return True
    replaces_all = approval.replace and approval.changes_arguments
    return bool(call.unsandboxed) and not replaces_all and "unsandboxed" not in changes


async def _chosen(choice: Choice, session: str) -> bool:
    verdict = choice(session) if callable(choice) else choice
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)
