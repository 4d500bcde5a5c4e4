"""The tools that a host exposes, and its policy on approving them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from ..session.calls import Plan
from ..session.errors import UsageError
from ..session.messages import ToolCall, ToolDefinition
from ..session.operations import Outcome, Result, Work
from ..session.settings import Configuration, Policy
from ..session.text import one_line, parse_json, written_arguments
from .base import InvalidCallError, Translator, plain_result
from .mcp import McpTranslator
from .purity import no_io


class Registry:
    def __init__(self, translators: Iterable[Translator] = (), policy: Mapping[str, Policy] = {}) -> None:
        self._policy = policy
        self._translators: dict[str, Translator] = {}
        for translator in translators:
            name = translator.definition.name
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
                raise UsageError(f"providers refuse the tool name {name!r}: use 1 to 64 letters, digits, _ and -")
            if name in self._translators:
                raise UsageError(f"two tools are named {name!r}")
            self._translators[name] = translator

    @property
    def definitions(self) -> list[ToolDefinition]:
        return [translator.definition for translator in self._translators.values()]

    def translate(self, call: ToolCall, configuration: Configuration) -> Plan | str:
        exposed = {tool.name: tool for tool in configuration.tools if tool.route or tool.name in self._translators}
        if (definition := exposed.get(call.name)) is None:
            return f"Unknown tool {call.name[:80]!r}. Available: {', '.join(exposed) or 'none'}."
        policies = {
            policy
            for rules in (self._policy, configuration.settings.approvals or {})
            for pattern, policy in rules.items()
            if fnmatchcase(call.name, pattern)
        }
        if "deny" in policies:
            return f"Not run: policy denies the use of {call.name}."
        try:
            # Not cleaned yet, so that a translator can refuse what cleaning would turn into another command.
            arguments = written_arguments(call.arguments)
        except ValueError as error:
            return f"Invalid arguments for {call.name}: not a JSON object ({error})."
        try:
            with no_io():
                translator = McpTranslator(definition) if definition.route else self._translators[call.name]
                work = [_storable(part) for part in translator.translate(arguments)]
        except InvalidCallError as error:
            return f"Invalid arguments for {call.name}: {error}"
        except (Exception, SystemExit) as error:
            return f"Not run: the tool {call.name} failed with {_describe(error)}"
        return Plan(work, "ask" in policies) if work else f"Not run: the tool {call.name} planned no work."

    def format(self, tool: str, outcomes: Sequence[Outcome]) -> Result:
        if tool not in self._translators:
            return plain_result(outcomes)
        try:
            with no_io():
                return Result.model_validate(self._translators[tool].format(outcomes))
        except (Exception, SystemExit) as error:
            # The work is done, and the model must not be led to repeat it.
            plain = plain_result(outcomes)
            text = f"The call ran, but formatting its result failed with {_describe(error)}\n{plain.text}"
            return plain.model_copy(update={"text": text, "is_error": True})


def _storable(work: Work) -> Work:
    return Work.model_validate(parse_json(json.dumps(dict(work))))


def _describe(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}", 500)
