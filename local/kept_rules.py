"""The `allow` rules that the user keeps for a workspace, so that later sessions there do not ask again.

They are a file in `DAWAM_HOME`, which the sandbox hides. No worker reads it. `run`, `chat` and ACP add the rules to the
`allow` of the session that they attach to, and only if that is the user's own: see `target.py`.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, ValidationError

from dawam.activities.sandbox.process_setup import is_model_command
from dawam.config import Config
from dawam.session.errors import UsageError
from dawam.session.record import Versioned, explain
from dawam.session.settings.fields import MOST_ALLOWED
from dawam.session.settings.rule_checks import impossible_rules
from dawam.store.blobs.disk import read_if_present, write_atomically
from dawam.store.locks import locked

NOT_KEPT = "rules are kept only for the sessions that run, chat or an editor serves on this machine"


class WorkspaceRules(Versioned):
    workspace: str
    allow: tuple[str, ...] = Field(max_length=MOST_ALLOWED)


@dataclass(frozen=True)
class KeptRules:
    """Each method raises UsageError if the file is damaged or cannot be used, and then leaves it as it is."""

    workspace: str
    path: Path

    @classmethod
    def of(cls, config: Config, workspace: str) -> "KeptRules":
        """`workspace` is a real path."""
        name = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]
        return cls(workspace, config.folder("rules") / f"{name}.json")

    def read(self) -> tuple[str, ...]:
        try:
            data = read_if_present(self.path)
            rules = () if data is None else WorkspaceRules.model_validate_json(data).allow
            problem = impossible_rules(rules)
        except OSError as error:
            problem = error.strerror or str(error)
        except ValidationError as error:
            problem = explain(error)
        if problem:
            raise UsageError(f"cannot read the rules kept for {self.workspace}: {problem}. Mend or delete {self.path}")
        return rules

    def add(self, rules: Iterable[str]) -> None:
        if is_model_command():
            raise UsageError("only a person may keep a rule, and a model has started this command. Ask the user to")
        self._change(lambda kept: tuple(dict.fromkeys([*kept, *rules])))

    def remove(self, rules: Iterable[str]) -> None:
        self._change(lambda kept: tuple(rule for rule in kept if rule not in rules))

    def _change(self, change: Callable[[tuple[str, ...]], tuple[str, ...]]) -> None:
        try:
            with locked(self.path.with_name("lock")):
                if len(rules := change(self.read())) > MOST_ALLOWED:
                    raise UsageError(f"a workspace keeps {MOST_ALLOWED} rules at most. Remove some with /permissions")
                write_atomically(self.path, WorkspaceRules(workspace=self.workspace, allow=rules).to_json())
        except OSError as error:
            raise UsageError(f"cannot write the kept rules to {self.path}: {error.strerror}") from None
