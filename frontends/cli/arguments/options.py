"""The arguments and flags that several commands share. The flags of settings are derived in `flags.py`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

SessionId = Annotated[str, Argument(metavar="ID", help="The session.")]
CallId = Annotated[
    str, Argument(metavar="CALL", help="The call, as in call00003, or a descendant's, as in call00001/call00003.")
]
Json = Annotated[bool, Option("--json", help="Print JSON Lines.")]
Stdin = Annotated[bool, Option("--stdin", help="Send what is piped in, after the text.")]
InputId = Annotated[str | None, Option(metavar="ID", help="An id that makes redelivery harmless.")]
Images = Annotated[list[Path] | None, Option("--image", metavar="PATH", help="Attach an image. May be repeated.")]
Session = Annotated[str | None, Option("--session", "-s", metavar="ID", help="Start or resume this session.")]
Latest = Annotated[bool, Option("--continue", "-c", help="Resume the latest session of this workspace.")]
Checkpoints = Annotated[
    bool | None,
    Option(
        "--checkpoints/--no-checkpoints",
        help="Save the workspace before each input, for diff and undo. The session remembers. [default: on in chat]",
    ),
]
Overwrite = Annotated[bool, Option("--force", help="Put files back even if they were changed again afterwards.")]
TaskQueue = Annotated[str | None, Option(metavar="Q", help="Leave the session to the workers of this queue.")]
_BACKTESTED = {
    "tools", "hooks", "expose", "ask", "allow", "deny", "mcp_config", "sandbox", "model", "system_prompt", "effort",
    "context_window", "max_output_tokens", "max_requests", "retry_for",
}  # fmt: skip


class TakesSettings(TyperCommand):
    """A command that also has a flag for each setting whose `Flag` names it. The values are put in `context.obj`.

    The flags are added only once the command is chosen. They need pydantic, which would slow `dawam --help` down.
    """

    _derived: list[Any] | None = None

    def get_params(self, ctx: Any) -> list[Any]:
        if self._derived is None:
            self._derived = self._options()
            self.params += self._derived
        return super().get_params(ctx)

    def _options(self) -> list[Any]:
        from .flags import options

        return options("chat" if self.name == "acp" else str(self.name))

    def invoke(self, ctx: Any) -> Any:
        values = {option.name: ctx.params.pop(option.name) for option in self._derived or ()}
        ctx.obj = {name: value for name, value in values.items() if value not in (None, ())}
        return super().invoke(ctx)


class TakesWorkerSettings(TakesSettings):
    """A command that runs a worker, and so has the flags of `dawam worker`."""

    def _options(self) -> list[Any]:
        from .flags import options

        # `serve` answers probes on its own port.
        return [option for option in options("worker") if option.name != "health_address"]


class TakesBacktestSettings(TakesSettings):
    """It has all the flags of `dawam worker`, so that they can be pasted, but shows only those that have an effect."""

    def _options(self) -> list[Any]:
        from .flags import options

        found = options("worker")
        for option in found:
            option.hidden = option.name not in _BACKTESTED
        return found


class TakesSessionSettings(TakesSettings):
    """A command that serves nothing, and so has only those flags of `run` that set up the session itself."""

    def _options(self) -> list[Any]:
        from dawam.session.settings.fields import Settings

        from .flags import options

        names = {*Settings.model_fields, "ask", "deny"} - {"tools", "sandbox", "sandbox_network"}
        return [option for option in options("run") if option.name in names]
