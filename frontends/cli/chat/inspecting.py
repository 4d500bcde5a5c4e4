"""What `/status`, `/model` and `/show` print in `chat`."""

import json

from dawam.frontends.cli.render.formatting import short_arguments, usage_line
from dawam.frontends.cli.render.results import whole_result
from dawam.frontends.cli.text import Line
from dawam.local.attached import AttachedSession
from dawam.local.models import model_choices
from dawam.session.context.messages import ToolCall
from dawam.session.errors import UsageError
from dawam.session.log import items as log
from dawam.session.log.calls import LoggedCalls
from dawam.session.settings.configuration import Configuration, RuleLists
from dawam.session.text import one_line

_SHOWN_MODELS = 20


async def status_lines(attached: AttachedSession) -> list[Line]:
    state, settings, target = attached.state, attached.next_settings, attached.target
    model = settings.model or target.model
    facts = {
        "Session": attached.session,
        "Title": state.title,
        "Model": model,
        "Effort": settings.effort or "the model's default",
        "Workspace": target.hosting and target.hosting.workspace,
    }
    if configuration := await _latest_configuration(attached):
        if configuration.model == model:
            facts["Model"] = f"{model}, with a window of {configuration.context_window:,} tokens"
        facts |= {
            "Workspace": configuration.workspace,
            "Sandbox": _sandbox(configuration),
            "Tools": ", ".join(tool.name for tool in configuration.tools),
            "Worker rules": _rules(configuration.worker_rules),
            "Workspace rules": _rules(configuration.workspace_rules),
        }
    facts |= {
        "Plan": "on, so the workspace is read-only" if settings.plan else None,
        "Approvals": json.dumps(settings.approvals, ensure_ascii=False) if settings.approvals else None,
        "Allowed": ", ".join(settings.allow or ()),
        "Used": usage_line(state),
        "Temporal UI": attached.link,
    }
    return [Line(value, "dim", label=f"{name:<17}") for name, value in facts.items() if value]


async def _latest_configuration(attached: AttachedSession) -> Configuration | None:
    """After `/clear`, or an undo of the first task, the state has none until the next prompt."""
    if attached.state.configuration or not attached.state.seq:
        return attached.state.configuration
    items = reversed(await attached.target.client.log(attached.session, abandoned=True))
    return next((item.configuration for item in items if isinstance(item, log.Configured) and item.configuration), None)


async def model_lines(attached: AttachedSession, word: str = "") -> list[Line]:
    """The models that have this word in their name."""
    target = attached.target
    current = attached.next_settings.model or target.model or ""
    if not target.hosting:
        return [Line(f"The model is {current}. Only its worker knows the others. Write /model PROVIDER:NAME", "dim")]
    choices, problem = await model_choices(current)
    models = [one for one in choices if word.lower() in one.lower()]
    lines = [Line(f"{'*' if one == current else ' '} {one_line(one, 200)}") for one in models[:_SHOWN_MODELS]]
    if len(models) > _SHOWN_MODELS:
        lines.append(Line(f"  and {len(models) - _SHOWN_MODELS} more. To search them: /model WORD", "dim"))
    if not models:
        lines.append(Line(f"No model's name has {word!r} in it", "dim"))
    if problem:
        lines.append(Line(f"! {problem}", "yellow"))
    return [*lines, Line("To change it: /model PROVIDER:NAME", "dim")]


async def call_lines(attached: AttachedSession, call_id: str | None) -> list[Line]:
    """A call's whole result. With no id, show the call that returned last."""
    items = await attached.target.client.log(attached.session) if attached.state.seq else []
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
