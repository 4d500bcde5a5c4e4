"""What the core needs from a worker's tools. `translators/registry.py` implements it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import JsonValue

from dawam.session.context.messages import ToolCall, ToolDefinition
from dawam.session.hooks.protocol import HookName
from dawam.session.settings.fields import Policy
from dawam.session.settings.restrictions import CallRules

from .operations import Outcome, Result, Work


@dataclass(frozen=True)
class Plan:
    """What a valid call is translated into."""

    work: Sequence[Work]
    needs_approval: bool = False


@dataclass(frozen=True)
class CallInfo:
    """What a tool's approval predicate is told about a call, besides its arguments."""

    session: str
    workspace: str
    context: JsonValue
    call_id: str
    input_id: str


class Tools(Protocol):
    """The worker's tools and policy. No method does I/O or raises."""

    @property
    def deploy(self) -> str:
        """A digest of the tools' definitions and the default prompt."""

    @property
    def definitions(self) -> Sequence[ToolDefinition]: ...

    @property
    def hooks(self) -> tuple[HookName, ...] | None:
        """The hooks that the worker defines. None if it was given no `Hooks` at all."""

    @property
    def uses_workspace(self) -> bool:
        """Whether any of the tools does its work in the workspace, as opposed to a function or an MCP server."""

    def claim(self, work: Work) -> Literal["host", "store"]:
        """Where the claim of this work is to be kept."""

    def policy(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> Policy:
        """The stricter of the worker's and the session's policy for a call with this work."""

    def why_denied(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> str:
        """The result to give the model for a call whose policy is `deny`."""

    def always(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> tuple[str, ...]:
        """The rules that would let this call run if they were in the session's `allow`, if there are any."""

    def leaves_sandbox(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> bool:
        """Whether the session has a sandbox, and a call with this work would run outside it."""

    def judged_path(self, tool: str, work: Work, restrictions: CallRules) -> str | None:
        """The work's path, if a permission rule depends on how that path is spelt."""

    def has_shell(self, restrictions: CallRules) -> bool:
        """Whether a session under these restrictions can run commands."""

    def offers(self, tool: str, work: Work) -> bool:
        """Whether the worker still exposes the tool that planned this work."""

    def translate(
        self, call: ToolCall, shown: Sequence[ToolDefinition], restrictions: CallRules, workspace: str
    ) -> Plan | str:
        """Return the call's work, or the error to give the model. `shown` has the tools that the model was offered."""

    def holds(self, call: ToolCall, info: CallInfo) -> bool:
        """Whether the tool's own predicate wants this call approved. A predicate that raises counts as a yes."""

    def context_problem(self, context: JsonValue) -> str | None:
        """What is wrong with a context, if tools declare a type for it."""

    def format(self, tool: str, outcomes: Sequence[Outcome]) -> Result:
        """Turn the outcomes of a call's operations into the result that the model sees."""
