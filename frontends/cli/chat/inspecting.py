"""What `/status` and `/show` print in `chat`."""

import json
from collections.abc import Sequence

from dawam.frontends.cli.render.formatting import short_arguments, usage_line
from dawam.frontends.cli.render.results import whole_result
from dawam.frontends.cli.text import Line
from dawam.session.context.messages import ToolCall
from dawam.session.errors import UsageError
from dawam.session.log import items as log
from dawam.session.log.calls import LoggedCalls
from dawam.session.settings.configuration import Configuration, RuleLists
from dawam.session.state import State


def status_lines(session: str, state: State, link: str | None, model: str | None) -> list[Line]:
    facts = {"Session": session, "Model": model}
    if configuration := state.configuration:
        settings = configuration.settings
        facts |= {
            "Model": f"{configuration.model}, with a window of {configuration.context_window:,} tokens",
            "Effort": settings.effort or "the model's default",
            "Workspace": configuration.workspace,
            "Sandbox": _sandbox(configuration),
            "Tools": ", ".join(tool.name for tool in configuration.tools),
            "Approvals": json.dumps(settings.approvals, ensure_ascii=False) if settings.approvals else None,
            "Allowed": ", ".join(settings.allow or ()),
            "Worker rules": _rules(configuration.worker_rules),
            "Workspace rules": _rules(configuration.workspace_rules),
            "Used": usage_line(state),
        }
    return [Line(f"{name:<17}{value}", "dim") for name, value in (facts | {"Temporal UI": link}).items() if value]


def call_lines(items: Sequence[log.Item], call_id: str | None) -> list[Line]:
    """A call's whole result. With no id, show the call that returned last."""
    ends = [item for item in items if isinstance(item, log.Resulted | log.Exited)]
    if not call_id:
        if not ends:
            raise UsageError("no call has returned yet")
        call_id = ends[-1].call_id
    call = LoggedCalls.of(items).get(call_id)
    texts = [end.text for end in (call.result, call.exit) if end] if call else []
    if not (call and texts):
        raise UsageError(f"{call_id} has no result in this session")
    heading = f"{call_id} {call.tool}: {short_arguments(ToolCall(name=call.tool, arguments=call.model_arguments))}"
    return [Line(heading, "cyan"), *whole_result(call.tool, "\n".join(texts))]


def _sandbox(configuration: Configuration) -> str:
    settings = configuration.settings
    if not settings.sandbox:
        return "off"
    if configuration.no_sandbox:
        return "unavailable here, so each command is asked about"
    way_out = "No command may leave it" if settings.sandbox is True else "A command leaves it only if you agree"
    return f"on, {'with' if settings.sandbox_network else 'without'} the network. {way_out}"


def _rules(lists: RuleLists | None) -> str:
    return "; ".join(f"{name} {', '.join(rules)}" for name, rules in lists or () if rules)
