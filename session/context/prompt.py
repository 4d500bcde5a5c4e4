"""The system prompt."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from dawam.session.settings.configuration import AgentSummary, WorkspaceInfo
from dawam.session.settings.fields import Settings

from .messages import ToolDefinition

DEFAULT_PROMPT = (
    "You are a capable agent. Carry the user's request through to the end, check your work, and then answer concisely."
)
_TOOLS = (
    "Your tool calls start at once and run side by side in the background. A slow call first gives a placeholder, and "
    "its result comes later in a message that names the call. Never poll, sleep or repeat a call in order to wait: do "
    "other work, or reply without calls, and you are woken when a call ends. A reply without calls while nothing runs "
    "is your final answer."
)
_WORKSPACE_TOOLS = {"Bash", "Read", "Edit", "Write", "ViewImage", "Attach", "SkillUse"}
_IN_A_REPOSITORY = (
    "In a repository, read the code before you change it, follow its conventions, and change no more than the task "
    "needs. Run the tests that cover your change, and say what you could not check. Changes that you did not make are "
    "the user's: keep them. Do not commit, push or rewrite history unless asked."
)
_SANDBOX = (
    "Commands and file tools run in a sandbox. They can write to the workspace, and to a /tmp and a home of this "
    "session's own, which last between commands and which the user does not see. The user's real home is hidden, "
    "apart from the programs on PATH, and all else is read-only. Git can commit, but its hooks and configuration are "
    "read-only. A command cannot see or kill the processes of another, so start a server with `background`, and end it "
    "with Cancel."
)
_NETWORK = {
    True: "Commands have the machine's network.",
    False: "There is no network, except a localhost that only this session's sandboxed commands share.",
}
_WAY_OUT = (
    "When a command needs more, as to install a package, push, or serve the user's browser, call Bash with "
    "`unsandboxed: true`. The user is then asked, and it runs with their own rights, home, /tmp and network. Do that "
    "only for the step that needs it, and do not try to get round the sandbox in any other way."
)
_NO_WAY_OUT = "No command can leave the sandbox. If the task needs more, tell the user what."
_NO_SANDBOX = (
    "There is no sandbox here, so commands run with the user's own rights. The user is asked before each command, and "
    "before a file tool leaves the workspace or touches a dotfile."
)

# A plan is told of in notes, since a change of the system prompt would break the provider's cache.
PRESENT_THE_PLAN = "Do not work round that: present your plan as your answer, and the user will decide when you may act"
PLAN_BEGUN = (
    "The user wants a plan before any change, so the workspace is read-only from now until you are told otherwise. "
    "Read, search and run what changes nothing. Edits, commits, commands outside the sandbox and tools that may change "
    "something are refused. A sandbox's own /tmp and home stay writable. Then present your plan as your answer."
)
PLAN_LIFTED = (
    "The user has ended the planning, and the workspace is writable again. A command that you started during the "
    "planning stays read-only, so start it again if it must write."
)


def system_prompt(
    settings: Settings,
    workspace_info: WorkspaceInfo,
    tools: Sequence[ToolDefinition],
    agents: Sequence[AgentSummary] = (),
    host_description: str | None = None,
) -> str:
    """The session's own prompt, then what the model must know of the harness and the workspace."""
    parts = opening_parts(settings, workspace_info, tools)
    servers = {tool.route[0] for tool in tools if tool.route}
    for server, text in (workspace_info.server_instructions or {}).items():
        if server in servers:
            parts.append(f"What the MCP server {server!r} says of its own tools:\n\n{text}")
    parts.append(workspace_info.instructions)
    if workspace_info.skills and any(tool.name == "SkillUse" for tool in tools):
        skills = "\n".join(f"- {skill.name}: {skill.description}" for skill in workspace_info.skills)
        parts.append(f"Skills. Load one with SkillUse when its description fits the task:\n{skills}")
    return "\n\n".join(filter(None, (*parts, *closing_parts(settings, agents, host_description))))


# In these two lists each part has its place, and is None if it does not apply. A backtest replaces them place by place.


def opening_parts(
    settings: Settings, workspace_info: WorkspaceInfo, tools: Sequence[ToolDefinition]
) -> list[str | None]:
    names = {tool.name for tool in tools}
    edits_code = settings.system_prompt == DEFAULT_PROMPT and names & {"Bash", "Edit"}
    return [
        settings.system_prompt,
        _TOOLS if tools else None,
        _IN_A_REPOSITORY if edits_code else None,
        f"The workspace is {workspace_info.workspace}." if names & _WORKSPACE_TOOLS else None,
        _sandbox(settings, workspace_info) if "Bash" in names and settings.sandbox else None,
    ]


def closing_parts(settings: Settings, agents: Sequence[AgentSummary], host_description: str | None) -> list[str | None]:
    lines = "\n".join(f"- {agent.name}: {agent.description}" for agent in agents)
    schema, has_schema = json.dumps(settings.output_schema, ensure_ascii=False), settings.output_schema is not None
    return [
        f"Agents. Name one in a call of Agent when its description fits the task:\n{lines}" if agents else None,
        host_description if settings.system_prompt == DEFAULT_PROMPT else None,
        f"Your final answer must be only JSON that meets this JSON Schema:\n{schema}" if has_schema else None,
    ]


def date_at(seconds: float) -> str:
    """The date as it is given to the model, in the worker's time zone."""
    return datetime.fromtimestamp(seconds, UTC).astimezone().strftime("%Y-%m-%d, a %A")


def _sandbox(settings: Settings, workspace_info: WorkspaceInfo) -> str:
    if workspace_info.no_sandbox:
        return _NO_SANDBOX
    way_out = _NO_WAY_OUT if settings.sandbox is True else _WAY_OUT
    return " ".join(
        filter(None, (_SANDBOX, _NETWORK[bool(settings.sandbox_network)], workspace_info.sandbox_facts, way_out))
    )
