"""The system prompt."""

import json
from collections.abc import Sequence

from .messages import ToolDefinition
from .settings import Settings, Site

DEFAULT_PROMPT = (
    "You are a capable agent. Carry the user's request through to the end, check your work, and then answer concisely."
)
_TOOLS = (
    "Your tool calls start at once and run side by side in the background. A slow call first gives a placeholder, and "
    "its result comes later in a message that names the call. Never poll, sleep or repeat a call in order to wait: do "
    "other work, or reply without calls, and you are woken when a call ends. A reply without calls while nothing runs "
    "is your final answer."
)
_WORKSPACE_TOOLS = {"Bash", "ViewImage", "SkillUse"}


def system_prompt(settings: Settings, site: Site, tools: Sequence[ToolDefinition]) -> str:
    """The session's own prompt, then what the model must know of the harness and the workspace."""
    names = {tool.name for tool in tools}
    parts = [settings.system_prompt, _TOOLS if tools else None]
    if names & _WORKSPACE_TOOLS:
        parts.append(f"The workspace is {site.workspace}.")
    if site.instructions:
        parts.append(f"Instructions from the workspace's AGENTS.md:\n\n{site.instructions}")
    if site.skills and "SkillUse" in names:
        skills = "\n".join(f"- {skill.name}: {skill.description}" for skill in site.skills)
        parts.append(f"Skills. Load one with SkillUse when its description fits the task:\n{skills}")
    if settings.output_schema is not None:
        schema = json.dumps(settings.output_schema, ensure_ascii=False)
        parts.append(f"Your final answer must be only JSON that meets this JSON Schema:\n{schema}")
    return "\n\n".join(part for part in parts if part)
