"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SessionId = Annotated[str, Argument(metavar="ID", help="The session.")]
CallId = Annotated[str, Argument(metavar="CALL", help="The call, as in call00003.")]
Json = Annotated[bool, Option("--json", help="Print JSON Lines.")]
InputId = Annotated[str | None, Option(metavar="ID", help="An id that makes redelivery harmless.")]
Session = Annotated[str | None, Option("--session", "-s", metavar="ID", help="Start or resume this session.")]
Latest = Annotated[bool, Option("--continue", "-c", help="Resume the latest session of this workspace.")]
TaskQueue = Annotated[str | None, Option(metavar="Q", help="Leave the session to the workers of this queue.")]
Workspace = Annotated[Path | None, Option(metavar="DIR", help="Where commands run. [default: here]")]

Model = Annotated[str | None, Option("--model", "-m", metavar="PROVIDER:NAME", help="As in anthropic:NAME.")]
SystemPrompt = Annotated[str | None, Option(metavar="TEXT", help="Replaces the default instructions.")]
Effort = Annotated[str | None, Option(metavar="LEVEL", help="Reasoning: none, minimal, low, medium, high, xhigh, max.")]
ContextWindow = Annotated[int | None, Option(metavar="TOKENS", help="Compaction starts at 80% of this.")]
MaxTurns = Annotated[int | None, Option(metavar="N", help="For each input. [default: 200]")]
MaxTime = Annotated[str | None, Option(metavar="DURATION", help="For each input, as in 30m.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="For the whole session.")]
MaxCost = Annotated[float | None, Option(metavar="DOLLARS", help="For the whole session.")]
RetryFor = Annotated[str | None, Option(metavar="DURATION", help="Retry provider outages this long. [default: 2m]")]
OperationsQueue = Annotated[str | None, Option(metavar="Q", help="Run operations on the worker of this queue.")]
Expose = Annotated[str | None, Option(metavar="TOOL,...", help="Offer the model only these tools; '' for none.")]
Ask = Annotated[str | None, Option(metavar="TOOL,...", help="Hold calls to these tools for approval.")]
Deny = Annotated[str | None, Option(metavar="TOOL,...", help="Refuse calls to these tools.")]

Tools = Annotated[list[str] | None, Option(metavar="MODULE:ATTRIBUTE", help="Your own tools. May be repeated.")]
McpConfig = Annotated[Path | None, Option(metavar="FILE", help="An mcpServers file.")]
Sandbox = Annotated[bool | None, Option("--sandbox/--no-sandbox", help="Run Bash under bubblewrap.")]
SandboxNetwork = Annotated[
    bool | None, Option("--sandbox-network/--no-sandbox-network", help="Let sandboxed commands use the network.")
]
