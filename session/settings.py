"""A session's settings, and the configuration that a worker resolves them into."""

from typing import Any, Literal

from pydantic import Field, FiniteFloat, JsonValue, PositiveFloat, PositiveInt

from .messages import Effort, ToolDefinition
from .record import Record

Policy = Literal["allow", "ask", "deny"]


class Settings(Record):
    """What a session's starter may choose. The worker's defaults fill what is left out."""

    model: str | None = Field(None, description="PROVIDER:NAME")
    system_prompt: str | None = None
    tools: tuple[str, ...] | None = Field(None, description="A subset of what the host exposes")
    approvals: dict[str, Policy] | None = Field(None, description="By tool name or glob. Only tightens the host's")
    workspace: str | None = Field(None, description="A folder inside the worker's own")
    context: JsonValue = Field(None, description="Given to tools. The model can neither see nor set it")
    effort: Effort | None = Field(None, description="How much the model reasons")
    output_schema: dict[str, Any] | None = Field(None, description="A JSON Schema that answers must meet")
    context_window: int | None = Field(None, ge=1000, description="In tokens")
    max_output_tokens: PositiveInt | None = Field(None, description="For each turn")
    max_turns: PositiveInt | None = Field(None, description="For each external input")
    max_seconds: PositiveFloat | None = Field(None, le=1e9, description="For each external input")
    max_tokens: PositiveInt | None = Field(None, description="For the whole session")
    max_cost: PositiveFloat | None = Field(None, le=1e9, description="For the whole session, in US dollars")
    retry_for: float | None = Field(None, ge=0, le=1e9, description="Seconds to retry a provider's transient errors")
    operations_queue: str | None = Field(None, min_length=1, max_length=200, description="Where operations run")


class Skill(Record):
    name: str
    description: str


class Site(Record):
    """What the worker that holds a workspace finds there."""

    host: str
    workspace: str
    instructions: str = ""
    """AGENTS.md."""
    skills: tuple[Skill, ...] = ()
    tools: tuple[ToolDefinition, ...] = ()
    """Those of MCP servers."""
    warnings: tuple[str, ...] = ()


class Configuration(Record):
    """All that shapes a request. It is recorded, so that a deploy cannot change a session's past."""

    settings: Settings
    model: str
    system: str
    tools: tuple[ToolDefinition, ...]
    workspace: str
    context_window: int
    max_turns: int
    retry_for: FiniteFloat
