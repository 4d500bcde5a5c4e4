"""The client, limited to what one caller may do. Every route checks here before it reads or writes a session.

Access to a subagent's session is decided by the root of its tree. The id alone does not prove which tree a session is
in, since anyone may name a session `a/call00001`. So the root is found by following the parent that each log records.

`Access.settings` are imposed on each write, since the session may be older than they are. An input that can carry
settings carries them, so the model never sees it without them. So does a fork, which would go back to earlier settings.
Another control, such as an approval, can lead to a turn too. If the settings are not in effect, a `settings` control
goes first, and the caller's control is sent only once a worker has accepted that.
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
from dawam.session.state import State
from dawam.session.subagents.protocol import CallStatus, check_session_id, root_id
from dawam.session.summary import Summary

from . import redaction
from .access import Access, Choice, RefusalError, takes_settings

NO_SESSION = "there is no such session"
"""The message both for a session that does not exist and for one that the caller may not see."""
_NEED_NO_SETTINGS = {"continue", "fork", "settings", "stop", "stop-when-idle", "interrupt"}
"""The controls that carry the imposed settings themselves, or that end the work."""
_IMPOSING_SECONDS = 30


class Caller:
    def __init__(self, client: Client, access: Access) -> None:
        self.client = client
        self.access = access

    async def require_visible(self, session: str, *, may_be_absent: bool = False) -> None:
        check_session_id(session)
        if not await self._can_see(session, may_be_absent=may_be_absent):
            raise RefusalError(404, NO_SESSION)

    async def may_list(self, summary: Summary) -> bool:
        """Whether the caller may see a summary. It must come from a search by the caller's labels."""
        if summary.parent:
            return await self._can_see(summary.session)
        return self.access.sessions is None or await _chosen(self.access.sessions, summary.session)

    async def admit(self, session: str, message: inbox.Input) -> dict[str, Any] | None:
        """Check a caller's input without sending it. Returns its signal, or None if the session already has it."""
        await self.require_writable(session, may_be_absent=isinstance(message, inbox.ExternalInput))
        signal = self.access.admit(message)
        # Check now: by the time of delivery, we may have started the session or sent an AG-UI run's other inputs.
        await self.client.check(signal)
        if takes_settings(message) and self.access.imposed:
            signal["settings"] = await self._imposing(session, signal.get("settings") or {})
        match message.payload:
            case inbox.ForkAt(settings=settings):
                signal["payload"]["settings"] = await self._fork_settings(session, settings or {}) or None
            case inbox.ChangeSettings():
                signal["payload"]["settings"] = await self._imposing(session, signal["payload"]["settings"])
            case inbox.Approve(call_id=path) as approval if "unsandboxed" not in self.access.grants:
                held = (await self.client.status(session)).pending_approvals
                if any(call.call_id == path and _leaves_sandbox(call, approval) for call in held):
                    self.access.require("unsandboxed")
            case inbox.Complete(call_id=path) if "result" not in self.access.grants:
                if not self.may_answer(await self._call(session, path)):
                    # This may be a retry of the very input that ended the call.
                    if (await self.client.answer(session, message.id)).state != "unknown":
                        return None
                    raise RefusalError(403, f"{path[:80]!r} is no open question, and this caller may not use result")
        return signal

    async def deliver(self, session: str, signal: dict[str, Any], *, is_new: bool = False) -> None:
        """Send a signal from `admit`. With `is_new`, it must be the input that starts the session, or its retry."""
        if signal["type"] != "external-input":
            if self.access.imposed and signal["payload"].get("action") not in _NEED_NO_SETTINGS:
                await self._impose(session)
        elif is_new or self._first_settings():
            is_own = await self.start(session, signal["id"])
            if is_new and not is_own and (await self.client.answer(session, signal["id"])).state == "unknown":
                raise RefusalError(409, "that name is taken")
        await self.client.deliver(session, signal)

    async def start(self, session: str, input_id: str | None = None) -> bool:
        """Start the session as this caller's, unless it exists. Returns what `Client.create` does."""
        is_own = await self.client.create(session, Settings.model_validate(self._first_settings()), input_id=input_id)
        # Two callers may both have found the id free. The session gets the labels of one, and the other is refused.
        await self.require_visible(session)
        return is_own

    async def fork(self, session: str, at: int, new: str, settings: SettingsPatch) -> None:
        await self.require_writable(session, may_be_absent=False)
        self.access.require("fork")
        await self.require_writable(new, may_be_absent=True)
        patch = await self._fork_settings(session, settings)
        await self.client.fork(session, at, new=new, settings=Settings.model_validate(patch))

    def may_answer(self, call: CallStatus | None) -> bool:
        """Whether the caller may give this call its result, even without the grant `result`.

        That holds for a question, and with `client_tools` for a client's tool. It never holds for a call that has not
        begun to wait, since that could turn out to wait for anything.
        """
        if call and call.waits_for == "client":
            return "client_tools" in self.access.grants
        return call is not None and call.waits_for == "question"

    def _first_settings(self) -> SettingsPatch:
        """The settings of a session that this caller starts. It gets its own folder, unless one is set or granted."""
        access = self.access
        first = access.imposed | ({"labels": access.kept_labels} if access.kept_labels else {})
        if "workspace" in access.grants or "workspace" in first:
            return first
        # The name is random because another caller may reuse the session's id after the session has been removed.
        return first | {"workspace": f"{OWN_FOLDERS}/{secrets.token_hex(12)}"}

    async def _fork_settings(self, session: str, settings: SettingsPatch) -> SettingsPatch:
        """A fork's settings, with today's labels. At the fork point, it may have had none, or an earlier owner's."""
        return await self._imposing(session, self.access.admit_settings(settings), with_labels=bool(self.access.labels))

    async def _imposing(self, session: str, patch: SettingsPatch, *, with_labels: bool = False) -> SettingsPatch:
        """The patch with the imposed settings. Imposed labels add to the session's, by which it is found and erased."""
        imposed = self.access.imposed
        if with_labels or "labels" in imposed:
            labels = patch.get("labels") or await self._labels(session) or {}
            imposed = imposed | {"labels": labels | self.access.kept_labels}
        return patch | imposed

    async def _impose(self, session: str) -> None:
        patch = await self._imposing(session, {})
        if State.of(await self.client.log(session, abandoned=True)).settings.has_in_effect(patch):
            return
        input_id = secrets.token_hex(16)
        control: dict[str, Any] = {"action": "settings", "settings": patch}
        await self.client.deliver(session, {"id": input_id, "type": "control", "payload": control})
        answer = await self.client.answer(session, input_id, wait=_IMPOSING_SECONDS)
        if answer.state == "rejected":
            why = redaction.answer(answer, details=self.access.details).text
            raise RefusalError(
                409, f"nothing was sent, since the worker refuses the settings that the host has set: {why}"
            )
        if answer.state != "answered":
            raise RefusalError(503, "no worker has yet accepted the settings that the host has set. Send this again")

    async def _call(self, session: str, path: str) -> CallStatus | None:
        """The running call at a path. A subagent's own status is read, since its parent's lags a moment behind."""
        call_id, _, below = path.partition("/")
        call = next((one for one in (await self.client.status(session)).running_calls if one.call_id == call_id), None)
        if not below:
            return call
        if call and call.child:
            return await self._call(call.child, below)
        return None

    async def require_writable(self, session: str, *, may_be_absent: bool) -> None:
        await self.require_visible(session, may_be_absent=may_be_absent)
        root = await self._root(session)
        if not await _chosen(self.access.write, root):
            raise RefusalError(403, "this caller may not write to this session")
        if root != session and "descendants" not in self.access.grants:
            raise RefusalError(403, f"this is a subagent's id. Send to {root!r}, and name its calls by their paths")
        # A subagent has a prompt and a budget of its own, which the caller's settings must not replace or get round.
        if root != session and self.access.imposed:
            raise RefusalError(403, f"this is a subagent's id, and this caller's settings are for its root, {root!r}")
        # A session under such an id would keep the real child from starting.
        if root != session and await self._labels(session) is None:
            raise RefusalError(
                400, "an id that ends as a subagent's does, in /call and a number, cannot start a session"
            )

    async def _can_see(self, session: str, *, may_be_absent: bool = False) -> bool:
        access = self.access
        if access.sessions is True and not access.labels:
            return True
        try:
            root = await self._root(session)
            if access.sessions is not None and not await _chosen(access.sessions, root):
                return False
            labels: Mapping[str, str] | None = await self._labels(root) if access.labels else {}
        except UsageError:
            # The id belongs to one of the application's other workflows. A caller must not learn that it exists.
            return False
        if labels is None:
            return may_be_absent
        return access.labels.items() <= labels.items()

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
                # It has no log yet, so there is nothing to leak. A stream checks again when the first items come.
                return root_id(session)
            if status.parent is None:
                break
            session = status.parent
        return session


def _leaves_sandbox(call: CallStatus, approval: inbox.Approve) -> bool:
    """Whether an approval would let a call out of the sandbox, judging by its status. The session checks again."""
    changes = approval.arguments or {}
    if call.tool.startswith(BASH) and changes.get("unsandboxed"):
        return True
    replaces_all = approval.replace and approval.changes_arguments
    return bool(call.unsandboxed) and not replaces_all and "unsandboxed" not in changes


async def _chosen(choice: Choice, session: str) -> bool:
    verdict = choice(session) if callable(choice) else choice
    if inspect.isawaitable(verdict):
        verdict = await verdict
    return bool(verdict)
