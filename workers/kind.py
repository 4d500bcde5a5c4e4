"""What sets one kind of worker apart from another, beyond the options that an application can give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from temporalio.worker import Interceptor

from dawam.session.settings.configuration import RuleLists
from dawam.translators.registry import Registry


@dataclass(frozen=True, kw_only=True)
class WorkerKind:
    """The defaults describe the shared worker: `dawam.Worker`, and the command `dawam worker`.

    The other kinds are the local workers (local/workers.py), the worker of `dawam serve`, and that of `dawam.testing`.
    """

    is_local: bool = False
    """Whether the worker serves one session tree for the person who started it, and not a whole queue."""
    interceptors: Sequence[Interceptor] = ()
    """These run before Dawam's own. A local worker gives the filter that keeps it to its session tree."""
    is_attended: bool = False
    """Whether a person is present. The default tools then include `AskUser`, and `Agent` if there are agent files."""
    reads_home: bool = True
    """Whether the skills and agent files in the user's home folder are used."""
    mcp_servers: Mapping[str, Any] = field(default_factory=dict)
    """MCP servers that an editor gave, in addition to those of the MCP file."""
    without_sandbox: Literal["stop", "ask", "run"] = "stop"
    """What to do if the default sandbox is unavailable: refuse to start, have each command approved, or run them."""
    given_rules: RuleLists | None = None
    """The rule lists that replace those which a session has kept from earlier workers. None means the worker's own."""
    registry_type: type[Registry] = Registry
    """A test that plays an export has its own, which takes recorded results as they are."""
