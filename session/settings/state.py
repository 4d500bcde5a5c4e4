"""A session's settings: those in effect, and those that are on their way. No other code merges them.

Only a worker can resolve settings into a configuration, because that needs its tools, its providers and the workspace.
So a change waits here until a worker has resolved it, which can take long if none is running. It waits in one of three
places, which take effect in this order:

    requested   from an opening or a fork
    changes     from `settings` controls
    of_inputs   from inputs that are queued

`now` is what is in effect, `upcoming` is what the next turn will have, and `after_inputs` is what an input that is sent
now will have.

A change that takes a right away must not wait, or a call could start between a person's forbidding it and a worker's
resolving that. So `restrictions` includes the tightening part of every waiting change, from the moment that it arrives.
Whatever judges a call or a limit must ask `restrictions`, and not the configuration.
"""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Self, cast

from pydantic import ValidationError

from dawam.session.inputs import inbox
from dawam.session.record import Record

from . import restrictions
from .configuration import Configuration, RuleLists
from .fields import Settings, SettingsPatch
from .restrictions import CallRules, Restrictions


class InputSettings(Record):
    patch: SettingsPatch
    accepted: bool = False
    """Whether a worker has accepted the patch. Until then, it may still be rejected."""


class SessionSettings(Record):
    configuration: Configuration | None = None
    requested: SettingsPatch | None = None
    """If these cannot be resolved they stay, and are not dropped, since they may be restrictions."""
    changes: dict[str, SettingsPatch] = {}
    of_inputs: dict[str, InputSettings] = {}
    """`changes` and `of_inputs` are both by input id."""
    bounds: SettingsPatch = {}
    """What a subagent has inherited, and cannot loosen."""
    tentative_bounds: SettingsPatch = {}
    """Tighter bounds, from settings that the parent's worker may yet reject."""
    worker_rules: RuleLists | None = None
    """Those of the latest configuration. A fork does not undo them, and a child starts with its parent's."""

    # What the settings are, and will be

    @property
    def now(self) -> Settings:
        """The session's own settings, without any input's overrides."""
        return self.configuration.session_settings if self.configuration else Settings()

    @property
    def upcoming(self) -> Settings:
        return _merged(self.now, self.requested or {}, *self.changes.values())

    def after_inputs(self, *later: SettingsPatch) -> Settings:
        """The settings once every queued input has joined, and then these patches have taken effect."""
        queued = (one.patch for one in self.of_inputs.values())
        return _merged(self.now, self.requested or {}, *self.changes.values(), *queued, *later)

    @property
    def to_keep(self) -> SettingsPatch:
        """The patch that gives a fork these settings, in place of those that held at its fork point."""
        kept = self.now.model_dump(mode="json") if self.configuration else {}
        if self.configuration and self.configuration.default_prompt:
            # The default prompt is there as its text, and would stay on as if someone had chosen it.
            kept["system_prompt"] = None
        return kept | _known(self.requested or {})

    @property
    def to_hand_over(self) -> SettingsPatch:
        """`to_keep` for a fork into a new session. Waiting changes stay behind, so their restrictions are added."""
        kept, holding = self.to_keep, self._restrictions_now | restrictions.within(self.requested or {})
        for patch in (*self.changes.values(), *(one.patch for one in self.of_inputs.values()), self.tentative_bounds):
            tighter = restrictions.tightening(holding, patch)
            kept, holding = kept | tighter, holding | tighter
        return kept

    @property
    def overrides(self) -> SettingsPatch:
        """The overrides in effect.

        They stay after their input is answered, until another input needs different ones.
        """
        return (self.configuration and self.configuration.overrides) or {}

    def labels(self, unread: Iterable[SettingsPatch] = ()) -> dict[str, str]:
        """The labels to publish. Those of an opening, a fork or a first input count before they are resolved."""
        patches = [self.requested or {}]
        if not self.configuration:
            patches += [*(one.patch for one in self.of_inputs.values()), *unread]
        for patch in patches:
            if "labels" in patch:
                with suppress(ValidationError):
                    return Settings(labels=patch["labels"]).labels or {}
        return self.now.labels or {}

    def sent_with(self, one: inbox.Input) -> SettingsPatch:
        """An input's settings, tightened by any `settings` control that has overtaken it in the queue."""
        return self.of_inputs[one.id].patch if one.id in self.of_inputs else inbox.settings_of(one)

    def has_in_effect(self, patch: SettingsPatch) -> bool:
        """Whether the patch would change nothing, now or later."""
        if not self.configuration or self.requested is not None or self.changes:
            return False
        if self.configuration.root and isinstance(patch.get("workspace"), str):
            patch = patch | {
                "workspace": posixpath.normpath(posixpath.join(self.configuration.root, patch["workspace"]))
            }
        return self.now.model_dump(mode="json", include=set(patch)) == patch

    def to_resolve(self, patch: SettingsPatch) -> SettingsPatch:
        """`requested` with the patch applied to it."""
        requested = self.requested or {}
        if not patch:
            return dict(requested)
        # No later value could correct a setting with a wrong name, so any new patch drops those.
        return _known(requested) | patch

    def first_change(self) -> tuple[str, SettingsPatch] | None:
        """The id of the control to resolve next, and its patch."""
        if not self.changes:
            return None
        input_id, patch = next(iter(self.changes.items()))
        # A change waits for a worker on its operations queue. If that name was mistyped, only a later change can
        # correct it, so use the latest name.
        for later in self.changes.values():
            if "operations_queue" in later:
                patch = patch | {"operations_queue": later["operations_queue"]}
        return input_id, self.to_resolve(patch)

    # What holds meanwhile

    def restrictions(
        self, overrides: SettingsPatch, unread: Iterable[SettingsPatch] = (), *, accepted_only: bool = False
    ) -> Restrictions:
        """The restrictions under these overrides. Waiting changes and `unread` count as far as they tighten.

        With `accepted_only`, the changes that a worker may yet reject are left out.
        """
        holding = dict(self._restrictions_now)
        patches = [one.patch for one in self.of_inputs.values() if one.accepted or not accepted_only]
        if not accepted_only:
            patches += [self.requested or {}, *self.changes.values(), *unread]
        tightenings = [restrictions.tightening(holding, patch) for patch in patches if patch]
        tentative = {} if accepted_only else self.tentative_bounds
        for patch in (*tightenings, overrides, self.bounds, tentative):
            if patch:
                holding |= restrictions.both(holding, patch)
        return cast("Restrictions", holding)

    def rules_on_calls(
        self, overrides: SettingsPatch, unread: Iterable[SettingsPatch] = (), *, accepted_only: bool = False
    ) -> CallRules:
        return {
            **self.restrictions(overrides, unread, accepted_only=accepted_only),
            "worker_rules": self.worker_rules,
            "workspace_rules": self.configuration.workspace_rules if self.configuration else None,
            "no_sandbox": self.configuration.no_sandbox if self.configuration else None,
        }

    @cached_property
    def _restrictions_now(self) -> SettingsPatch:
        return restrictions.of(self.now) if self.configuration else {}

    # How items change them

    def changed(self, **fields: Any) -> Self:
        """A copy with these fields changed. `model_copy` would also copy the cached property, which would be stale."""
        present = {name: getattr(self, name) for name in type(self).model_fields}
        return cast("Self", self.model_construct(**present | fields))

    def opened(self, patch: SettingsPatch) -> Self:
        changes = {input_id: change | patch for input_id, change in self.changes.items()}
        return self.changed(requested=self.to_resolve(patch), changes=changes)

    def configured(self, configuration: Configuration | None) -> Self:
        """A worker has resolved `requested`. None means that the configuration has not changed."""
        configuration = configuration or self.configuration
        return self.changed(
            configuration=configuration, requested=None, worker_rules=configuration and configuration.worker_rules
        )

    def with_change(self, input_id: str, patch: SettingsPatch) -> Self:
        return self.changed(changes=self.changes | {input_id: patch})

    def with_input(self, input_id: str, patch: SettingsPatch) -> Self:
        if not patch:
            return self

        def with_new_queue(earlier: SettingsPatch) -> SettingsPatch:
            """Give earlier settings the new operations queue, or a mistyped one would hold them up for ever."""
            return earlier | {name: patch[name] for name in earlier.keys() & patch.keys() & {"operations_queue"}}

        return self.changed(
            requested=self.requested and with_new_queue(self.requested),
            changes={change_id: with_new_queue(change) for change_id, change in self.changes.items()},
            of_inputs=self.of_inputs | {input_id: InputSettings(patch=patch)},
        )

    def accepted(self, input_id: str) -> Self:
        if input_id not in self.of_inputs:
            return self
        accepted = InputSettings(patch=self.of_inputs[input_id].patch, accepted=True)
        return self.changed(of_inputs=self.of_inputs | {input_id: accepted})

    def without_input(self, input_id: str) -> Self:
        """The input has joined, or was rejected."""
        if input_id not in self.of_inputs:
            return self
        return self.changed(of_inputs={key: one for key, one in self.of_inputs.items() if key != input_id})

    def settled(self, input_id: str, *, took_effect: bool) -> Self:
        """A control or a queued input has had its answer."""
        if input_id in self.changes:
            rest = self.changed(changes={key: one for key, one in self.changes.items() if key != input_id})
            return rest._restricting_inputs(self.changes[input_id]) if took_effect else rest
        if input_id not in self.of_inputs:
            return self
        # What a queued input tightened has held since it arrived, so a stop or a failure does not undo it.
        holding = self._restrictions_now | restrictions.within(self.requested or {})
        tighter = restrictions.tightening(holding, self.of_inputs[input_id].patch)
        rest = self.without_input(input_id)
        return rest.changed(requested=(self.requested or {}) | tighter) if tighter else rest

    def _restricting_inputs(self, change: SettingsPatch) -> Self:
        """A `settings` control overtakes queued inputs, so their older settings must not undo its restrictions."""
        of_inputs = {
            input_id: InputSettings(patch=restrictions.keeping(change, one.patch), accepted=one.accepted)
            for input_id, one in self.of_inputs.items()
        }
        return self.changed(of_inputs=of_inputs) if change else self


def _known(patch: SettingsPatch) -> SettingsPatch:
    return {name: value for name, value in patch.items() if name in Settings.model_fields}


def _merged(settings: Settings, *patches: SettingsPatch) -> Settings:
    """Apply the patches in order. A wrong value is skipped here, and is reported when its patch is resolved."""
    if not any(patches):
        return settings
    merged = settings.model_dump(mode="json", exclude_none=True)
    for patch in patches:
        merged |= _known(patch)
    try:
        return Settings.model_validate(merged)
    except ValidationError:
        valid = ({name: value for name, value in one.items() if inbox.are_valid({name: value})} for one in patches)
        return _merged(settings, *valid)
