"""The registry: the tools that a worker exposes, and its rules for approving their calls.

It implements the core's `Tools` protocol, which documents most of the methods. It runs the application's translators
and predicates in workflow code, where an exception would stall the session. So their exceptions are caught here, and
affect only the one call.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import JsonValue, TypeAdapter, ValidationError

from dawam.session.calls.operations import FUNCTION, Outcome, Result, Work
from dawam.session.calls.tools import CallInfo, Plan
from dawam.session.context.messages import ToolCall, ToolDefinition
from dawam.session.errors import UsageError
from dawam.session.hooks.protocol import HookName
from dawam.session.record import explain
from dawam.session.settings.configuration import AgentSummary, RuleLists
from dawam.session.settings.fields import Policy
from dawam.session.settings.restrictions import CallRules
from dawam.session.text import digest, one_line, parse_json, written_arguments

from .base import InvalidCallError, ToolError, Translator, plain_result
from .policy.call import PlannedCall
from .policy.decision import Judge, Source
from .purity import ForbiddenIoError, no_io
from .tools.bash import BashTranslator
from .tools.function import FunctionTranslator
from .tools.in_workflow import AgentTranslator, AskUserTranslator, CancelTranslator, ClientTranslator, SleepTranslator
from .tools.mcp import MCP, McpTranslator

Predicate = Callable[[dict[str, Any], CallInfo], bool]
"""Whether a call with these arguments needs approval."""
_WITHOUT_WORKSPACE = (FunctionTranslator, AgentTranslator, AskUserTranslator, CancelTranslator, SleepTranslator)


class Registry:
    def __init__(
        self,
        translators: Iterable[Translator] = (),
        policy: Mapping[str, Policy] = {},
        default_prompt: str | None = None,
        agents: Iterable[AgentSummary] = (),
        *,
        allow: Collection[str] = (),
        own: Collection[str] = (),
        predicates: Mapping[str, Predicate] = {},
        context_types: Sequence[TypeAdapter[Any]] = (),
        default_context: JsonValue = None,
        given_rules: RuleLists | None = None,
        sandbox: JsonValue = None,
        hooks: tuple[HookName, ...] | None = None,
        on_bug: Callable[[str, BaseException], None] = lambda *_: None,
    ) -> None:
        """`own` names the application's own tools, any of which may have the name of a built-in one.

        `given_rules` replace the rules that a session has kept from earlier workers, and `sandbox` describes this
        worker's sandbox. A session records both, so a change to either counts as a deploy. `on_bug` is called when the
        application's code raises, with the place and the exception.
        """
        self._on_bug = on_bug
        self.hooks = hooks
        self.has_store_claims = False
        """Whether the store can keep claims. The worker finds that out as it starts."""
        self.given_rules = given_rules or RuleLists()
        self._rules = Source(policy, allow)
        self._own = own
        self._predicates = predicates
        self._context_types = context_types
        self._default_context = default_context
        self._translators: dict[str, Translator] = {}
        for translator in translators:
            name = translator.definition.name
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
                raise UsageError(f"providers refuse the tool name {name!r}: use 1 to 64 letters, digits, _ and -")
            if name in self._translators:
                raise UsageError(f"two tools are named {name!r}")
            self._translators[name] = translator
        # Round-trip through JSON, so that these compare equal to the definitions in the log.
        self._definitions = {
            name: ToolDefinition.model_validate_json(one.definition.to_json())
            for name, one in self._translators.items()
        }
        self.uses_workspace = not all(isinstance(one, _WITHOUT_WORKSPACE) for one in self._translators.values())
        self.definitions = list(self._definitions.values())
        offered = [one.to_json().decode() for one in (*self.definitions, *agents)]
        self.deploy = digest(
            json.dumps([default_prompt, *offered, self.given_rules.model_dump(), sandbox, *(hooks or ())])
        )

    def claim(self, work: Work) -> Literal["host", "store"]:
        needs_no_disk = work.type == MCP or work.type.startswith(FUNCTION)
        return "store" if needs_no_disk and self.has_store_claims else "host"

    def policy(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> Policy:
        with no_io():
            return self._judge(restrictions).verdict(self._use(tool, work, workspace))

    def why_denied(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> str:
        return f"Not run: {self._judge(restrictions).why_denied(self._use(tool, work, workspace))}"

    def always(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> tuple[str, ...]:
        with no_io():
            return self._judge(restrictions).suggestions(self._use(tool, work, workspace))

    def leaves_sandbox(self, tool: str, work: Sequence[Work], workspace: str, restrictions: CallRules) -> bool:
        return self._judge(restrictions).leaves_sandbox(self._use(tool, work, workspace))

    def runs_commands_unasked(self, restrictions: CallRules) -> bool:
        """Whether the rules allow every Bash command without approval."""
        return self._judge(restrictions).on_every_call(self._use(BashTranslator.name)) == "allow"

    def judged_path(self, tool: str, work: Work, restrictions: CallRules) -> str | None:
        return self._judge(restrictions).judged_path(self._use(tool, [work]))

    def _judge(self, restrictions: CallRules) -> Judge:
        return Judge(self._rules, restrictions, self.given_rules)

    def _use(self, tool: str, work: Sequence[Work] = (), workspace: str = "/") -> PlannedCall:
        return PlannedCall(tool, tool not in self._own, work, workspace)

    def _is_denied_outright(self, tool: str, restrictions: CallRules) -> bool:
        return self._judge(restrictions).on_every_call(self._use(tool)) == "deny"

    def has_shell(self, restrictions: CallRules) -> bool:
        bash = BashTranslator.name
        return bash in self._translators and not self._is_denied_outright(bash, restrictions)

    def offers(self, tool: str, work: Work) -> bool:
        return tool in self._translators or work.type == MCP

    def translate(
        self, call: ToolCall, shown: Sequence[ToolDefinition], restrictions: CallRules, workspace: str = "/"
    ) -> Plan | str:
        is_known = any(tool.name == call.name and self._can_translate(tool) for tool in shown)
        if is_known and self._is_denied_outright(call.name, restrictions):
            return f"Not run: policy denies the use of {call.name}."
        if isinstance(work := self.work_of(call, shown), str):
            return work
        if (policy := self.policy(call.name, work, workspace, restrictions)) == "deny":
            return self.why_denied(call.name, work, workspace, restrictions)
        return Plan(work, policy == "ask")

    def work_of(self, call: ToolCall, shown: Sequence[ToolDefinition]) -> list[Work] | str:
        """The work of a valid call, whatever the rules say of it, or else the error to give the model."""
        definition = next((tool for tool in shown if tool.name == call.name), None)
        if definition is None or not self._can_translate(definition):
            available = ", ".join(tool.name for tool in shown if self._can_translate(tool))
            cause = "Not run: a deploy has removed the tool" if definition else "Unknown tool"
            return f"{cause} {call.name[:80]!r}. Available: {available or 'none'}."
        try:
            # The text is not cleaned yet, so that a translator can refuse what cleaning would turn into another
            # command.
            arguments = written_arguments(call.arguments)
        except ValueError as error:
            return f"Invalid arguments for {call.name}: not a JSON object ({error})."
        current = definition if definition.route or definition.client else self._definitions[call.name]
        changed_by_deploy = (
            f"Not run: a deploy has changed the tool {call.name} since you were shown it. That is no fault of yours. "
            "Make the call again by its new definition."
        )
        dropped = definition.parameters.get("properties", {}).keys() - current.parameters.get("properties", {}).keys()
        if definition.version != current.version or not dropped.isdisjoint(arguments):
            return changed_by_deploy
        try:
            with no_io():
                work = [_storable(part) for part in self._translator(definition).translate(arguments)]
        except InvalidCallError as error:
            is_as_shown = definition.parameters == current.parameters
            return f"Invalid arguments for {call.name}: {error}" if is_as_shown else changed_by_deploy
        except (Exception, SystemExit) as error:
            return f"Not run: the tool {call.name} failed with {self._describe(call.name, error)}"
        if current.read_only:
            work = [part.model_copy(update={"read_only": True}) for part in work]
        return work or f"Not run: the tool {call.name} planned no work."

    def _can_translate(self, tool: ToolDefinition) -> bool:
        return bool(tool.route or tool.client) or tool.name in self._translators

    def _translator(self, tool: ToolDefinition) -> Translator | ClientTranslator:
        if tool.client:
            return ClientTranslator()
        return McpTranslator(tool) if tool.route else self._translators[tool.name]

    def holds(self, call: ToolCall, circumstances: CallInfo) -> bool:
        if call.name not in self._predicates:
            return False
        try:
            with no_io():
                return self._predicates[call.name](written_arguments(call.arguments), circumstances)
        except (Exception, SystemExit) as error:
            self._on_bug(f"needs_approval of {call.name}", error)
            return True

    def context_problem(self, context: JsonValue) -> str | None:
        context = self._default_context if context is None else context
        try:
            with no_io():
                for kind in self._context_types:
                    kind.validate_json(json.dumps(context))
        except ValidationError as error:
            if context is None:
                return "context: this worker's tools need one. Send it in the input's settings or overrides"
            return f"context: it is not of the type that this worker's tools declare: {explain(error)}"
        except (Exception, SystemExit) as error:
            return f"context: its validation failed with {self._describe('the type of the context', error)}"
        return None

    def format(self, tool: str, outcomes: Sequence[Outcome]) -> Result:
        if tool not in self._translators:
            return plain_result(outcomes)
        try:
            with no_io():
                return Result.model_validate(self._translators[tool].format(outcomes))
        except (Exception, SystemExit) as error:
            # Say that the call ran, so that the model does not repeat it.
            plain = plain_result(outcomes)
            text = f"The call ran, but formatting its result failed with {self._describe(tool, error)}\n{plain.text}"
            return plain.model_copy(update={"text": text, "is_error": True})

    def _describe(self, place: str, error: BaseException) -> str:
        """Describe an exception for the model and the log. An unknown one may hold a secret, so give only its type."""
        if isinstance(error, ToolError | ForbiddenIoError):
            return one_line(f"{type(error).__name__}: {error}", 500)
        self._on_bug(place, error)
        return type(error).__name__


def _storable(work: Work) -> Work:
    """The work as the log will give it back. Raises if it is not valid JSON."""
    return Work.model_validate(parse_json(json.dumps(dict(work))))
