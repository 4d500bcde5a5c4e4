"""What a caller may do, and how that limits and changes the caller's inputs.

Nothing here does I/O. The checks that must look at a session are in `caller.py`.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

from pydantic import ValidationError

from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.record import explain
from dawam.session.settings.fields import OWN_FOLDERS, Settings, SettingsPatch
from dawam.session.settings.restrictions import UNSANDBOXED, parse_rule

if TYPE_CHECKING:
    from starlette.requests import Request

Choice = bool | Callable[[str], bool | Awaitable[bool]]
"""True or False for all sessions, or a function that decides for each. It gets the id of the root session."""

_ACTIONS = {control.model_fields["action"].default for control in get_args(get_args(inbox.Control)[0])}
GRANTS = frozenset(
    {*_ACTIONS, *Settings.model_fields, "crash", "reply_to", "by", "descendants", "details", "unsandboxed", "requests"}
)


class RefusalError(Exception):
    """Ends a request with this HTTP status. The message becomes the `error` of the response."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Access:
    """What `authorize` allows one request. It must pick the sessions by `labels`, by `sessions` or by both."""

    labels: Mapping[str, str] = field(default_factory=dict)
    """The caller sees only sessions that have all of these labels. A session that the caller starts gets them."""
    sessions: Choice | None = None
    """The caller sees only these sessions."""
    write: Choice = False
    """The visible sessions to which the caller may send text, files, images, interrupts and answers to questions."""
    listing: bool = True
    """Whether the caller may list the sessions that it sees."""
    grants: Collection[str] = ()
    """What else the caller may use, by name: controls, settings, and the few others of docs/http.md."""
    context: Any = None
    """The `context` of the caller's inputs."""
    by: str | None = None
    """The name that the log records with the caller's approvals and denials."""
    settings: Settings | None = None
    """Settings that every session gets when the caller writes to it. No grant lets the caller change them."""

    def __post_init__(self) -> None:
        if not self.labels and self.sessions is None:
            raise UsageError("an Access needs labels or sessions. For every session, say sessions=True")
        for name, choice in (("sessions", self.sessions or False), ("write", self.write)):
            if not (isinstance(choice, bool) or callable(choice)):
                raise UsageError(f"{name}: it is True, False or a function of a session's id")
        if unknown := set(self.grants) - GRANTS:
            raise UsageError(f"grants: there is no {min(unknown)!r} to grant. There are: {', '.join(sorted(GRANTS))}")
        _checked({"labels": dict(self.labels), "context": self.context})
        if not isinstance(self.settings, Settings | None):
            raise UsageError(f"settings: it is a dawam.Settings, not {type(self.settings).__name__}")
        if self.settings and self.settings.workspace is not None:
            _check_folder(self.settings.workspace)

    @cached_property
    def imposed(self) -> SettingsPatch:
        """`settings` as a patch. A workspace or labels of None count as not given."""
        patch = self.settings.model_dump(mode="json", exclude_unset=True) if self.settings else {}
        patch = {name: value for name, value in patch.items() if value or name not in ("workspace", "labels")}
        return {"make_workspace": True} | patch if "workspace" in patch else patch

    @cached_property
    def kept_labels(self) -> dict[str, str]:
        """The labels that the caller cannot take off a session."""
        return {**self.imposed.get("labels", {}), **self.labels}

    @property
    def details(self) -> bool:
        return "details" in self.grants

    def require(self, *names: str) -> None:
        if missing := [name for name in names if name not in self.grants]:
            raise RefusalError(403, f"this caller may not use {', '.join(missing)}")

    def _require_settings(self, *names: str) -> None:
        self.require(*names)
        fixed = self.imposed.keys() - {"labels"}
        if "model" in fixed:
            fixed.add("fallback_models")  # They would be a way to another model.
        if refused := [name for name in names if name in fixed]:
            raise RefusalError(403, f"this caller may not use {', '.join(refused)}, which the host has set")

    def admit(self, message: inbox.Input) -> dict[str, Any]:
        """Check a caller's input against the grants, and return the JSON of the signal to send for it.

        Whether a `result` control is allowed depends on its call, so `Caller.admit` checks that.
        """
        signal = message.model_dump(mode="json")
        if message.reply_to:
            self.require("reply_to")
        if isinstance(message, inbox.CrashInput):
            self.require("crash")
            return signal
        if message.settings:
            signal["settings"] = self.admit_settings(message.settings)
        self._require_for(message.overrides or {})
        if isinstance(message, inbox.ControlInput):
            signal["payload"] |= self._control(message.payload)
        if takes_settings(message) and self.context is not None:
            signal["overrides"] = (message.overrides or {}) | _checked({"context": self.context})
        return signal

    def admit_settings(self, patch: SettingsPatch) -> SettingsPatch:
        """Check a caller's settings against the grants, and return the settings to use."""
        patch = _checked(patch)
        self._require_for(patch)
        # On a worker that has no sandbox, a pattern in `allow` would let the matching calls run without one.
        allows_pattern = any(parse_rule(rule)[1] for rule in patch.get("allow") or ())
        if allows_pattern and "unsandboxed" not in self.grants:
            patch |= {"sandboxed_only": True}
        # The caller's own labels always stay. Otherwise it could pass a session to another tenant.
        if "labels" in patch and self.kept_labels:
            return patch | _checked({"labels": (patch["labels"] or {}) | self.kept_labels})
        return patch

    def _require_for(self, patch: SettingsPatch) -> None:
        self._require_settings(*patch)
        if any(parse_rule(rule)[0] == UNSANDBOXED for rule in patch.get("allow") or ()):
            self.require("unsandboxed")

    def _control(self, control: inbox.Control) -> dict[str, Any]:
        """Check a control against the grants, and return the fields that replace the ones that the caller sent."""
        if not isinstance(control, inbox.Interrupt | inbox.Complete):
            self.require(control.action)
        if isinstance(control, inbox.ChangeSettings | inbox.ForkAt) and control.settings:
            return {"settings": self.admit_settings(control.settings)}
        if isinstance(control, inbox.Approve) and control.always:
            self._require_settings("allow")
        if isinstance(control, inbox.Approve | inbox.Deny):
            if control.by not in (None, self.by):
                self.require("by")
            fields: dict[str, Any] = {"by": self.by or control.by}
            if isinstance(control, inbox.Approve) and "unsandboxed" not in self.grants:
                # The session enforces this when it reads the approval, since the call may not be held until then.
                fields["sandboxed_only"] = True
            return fields
        return {}


Authorize = Callable[["Request"], Access | Awaitable[Access | None] | None]


def takes_settings(message: inbox.Input) -> bool:
    """Whether the input has the fields `settings` and `overrides`, as text and `continue` do."""
    return isinstance(message, inbox.ExternalInput) or isinstance(message.payload, inbox.Continue)


def _check_folder(workspace: str) -> None:
    """An application may build the path from a tenant's name, which must not lead to the folders of others.

    If that name is empty or a dot, `tenants/NAME` is the folder that holds them all.
    """
    if {"", ".", "..", OWN_FOLDERS} & set(workspace.removeprefix("/").split("/")):
        raise UsageError(f"settings: no part of a workspace's path may be empty, `.`, `..` or {OWN_FOLDERS}")


def _checked(patch: SettingsPatch) -> SettingsPatch:
    try:
        return Settings.model_validate(patch).model_dump(mode="json", exclude_unset=True)
    except ValidationError as error:
        raise UsageError(f"wrong settings: {explain(error)}") from None
