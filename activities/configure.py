"""The Configure activity, which resolves a session's settings against this worker's models, tools and workspace."""

from collections.abc import Mapping

from temporalio import activity

from dawam.session.budget.price import Price
from dawam.session.commands import Failure, Resolution
from dawam.session.context.messages import Usage
from dawam.session.context.prompt import DEFAULT_PROMPT
from dawam.session.context.sizes import DEFAULT_CONTEXT_WINDOW
from dawam.session.errors import UsageError
from dawam.session.log.items import sent_settings
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import WorkspaceInfo
from dawam.session.settings.fields import Settings
from dawam.session.settings.resolving import Configuring, Resolver
from dawam.store.log.reader import Logs
from dawam.translators.registry import Registry
from dawam.workflows.payloads import Activity, InspectWorkspace

from .heartbeat import heartbeating
from .hooks.calling import HookCaller
from .llm import prices
from .llm.providers import Providers
from .operations.host import Host, host_marker_key
from .operations.last_seen import LastSeen
from .output_schema.checker import Checker

NO_MODEL = (
    "no model is set. Pass --model PROVIDER:NAME or set DAWAM_MODEL, and set the provider's key:\n"
    "  anthropic:NAME  with ANTHROPIC_API_KEY\n"
    "  openai:NAME     with OPENAI_API_KEY\n"
    "  chat:NAME       with DAWAM_CHAT_BASE_URL, for any Chat Completions server\n"
    "To look around without a key, run: dawam demo"
)
_OTHER_STORE = (
    "the worker that runs the operations uses another blob store, so images and large results could not cross. "
    "Give all workers and clients the same DAWAM_STORE"
)


class Configurator:
    def __init__(
        self,
        resolver: Resolver,
        providers: Providers,
        host: Host | None,
        logs: Logs,
        checker: Checker,
        tools: Registry,
        hooks: HookCaller,
    ) -> None:
        self._hooks = hooks
        self._tools = tools
        self._checker = checker
        self._resolver = resolver
        self._providers = providers
        self._host = host
        self._logs = logs

    @activity.defn(name=Activity.CONFIGURE)
    async def configure(self, request: Configuring) -> Resolution | InspectWorkspace | Failure:
        """Resolve the settings. If another worker holds the workspace, first ask the workflow to have it inspected."""
        if request.has_hooks:
            self._hooks.require()
        try:
            with heartbeating():
                return await self._configure(request)
        except UsageError as error:
            return Failure(message=str(error))

    async def _configure(self, request: Configuring) -> Resolution | InspectWorkspace | Failure:
        if request.default_prompt is None:
            request = request.model_copy(update={"default_prompt": not await self._chose_its_prompt(request)})
        choice = self._resolver.choose(request)
        model, schema = self._usable_model(choice.settings), choice.settings.output_schema
        if schema is not None and (problem := await self._checker.schema_problem(schema)):
            raise UsageError(problem)

        if request.workspace_info and not request.workspace_info.absence:
            await self._require_shared_store(request.workspace_info.host)
        workspace_info = request.workspace_info or await self._inspect(request, choice.settings)
        if not isinstance(workspace_info, WorkspaceInfo):
            return workspace_info

        agent_warnings: list[str] = []
        if request.agent:
            # The agent's definition may be a file in the workspace, and may name another model.
            request, agent_warnings = self._resolver.as_agent(request, workspace_info)
            choice = self._resolver.choose(request)
            model = self._usable_model(choice.settings)

        price = _price_of(model, self._providers.prices)
        resolution = self._resolver.resolve(request, choice, workspace_info, prices.context_window(model), price)
        price_warnings = _price_warnings(choice.settings, request.current, self._providers.prices)
        return resolution.model_copy(update={"warnings": (*resolution.warnings, *agent_warnings, *price_warnings)})

    async def _require_shared_store(self, host: str) -> None:
        """A worker that inspects a workspace leaves a marker in its store, and this worker must be able to see it."""
        if await self._logs.segments.store.get(host_marker_key(host)) is None:
            raise UsageError(_OTHER_STORE)

    async def _chose_its_prompt(self, request: Configuring) -> bool:
        """Whether the user set the system prompt. The first release did not record that, so search the log."""
        if request.current is None:
            return False
        items = await self._logs.read(await self._logs.view(activity.info().workflow_id or ""))
        prompt = request.current.system_prompt
        return any(sent_settings(item).get("system_prompt") == prompt for item in items)

    def _usable_model(self, settings: Settings) -> str:
        if not settings.model:
            raise UsageError(NO_MODEL)
        self._check_model(settings.model, settings)
        for fallback in settings.fallback_models or ():
            try:
                self._check_model(fallback, settings)
            except UsageError as error:
                raise UsageError(f"fallback_models: {error}") from None
        return settings.model

    def _check_model(self, model: str, settings: Settings) -> None:
        self._providers.resolve(model)
        if settings.max_cost and not prices.is_priced(model, self._providers.prices):
            advice = "Use max_tokens, or give the worker its price in DAWAM_PRICES"
            raise UsageError(f"the price of {model} is unknown, so max_cost cannot be kept. {advice}")

    async def _inspect(self, request: Configuring, settings: Settings) -> WorkspaceInfo | InspectWorkspace | Failure:
        """Inspect the workspace if this worker holds it. Otherwise return a request for the worker that does."""
        has_new_queue = request.current is None or request.current.operations_queue != settings.operations_queue
        host = None if has_new_queue and not request.inherits else request.host
        inspection = InspectWorkspace(
            queue=settings.operations_queue,
            host=host,
            workspace=settings.workspace,
            make_workspace=settings.make_workspace,
            confined=None if self._tools.has_shell(restrictions.on_calls(settings, request.worker_rules)) else True,
            sandbox=restrictions.isolation(restrictions.of(settings)),
        )
        if request.headers_for:
            user = request.headers_for.model_copy(update={"labels": settings.labels or {}, "context": settings.context})
            inspection = inspection.model_copy(update={"headers_for": user})
        if self._resolver.agents is not None:
            inspection = inspection.model_copy(update={"agents": True})
        if settings.system_prompt == DEFAULT_PROMPT and settings.workspace not in (request.host_description or ()):
            inspection = inspection.model_copy(update={"host_description": True})
        if host and host != (self._host and self._host.id):
            inspection = await self._with_absence(inspection, host, request, settings)
        if settings.operations_queue:
            return inspection
        if self._host is None:
            raise UsageError("this worker runs no operations. Name a queue for them with --operations-queue")
        if host in (None, self._host.id):
            return await self._host.inspect_directly(inspection)
        found = await self._host.inspect_for_absent_host(inspection) if inspection.host_is_away else None
        return found if isinstance(found, WorkspaceInfo | Failure) else inspection

    async def _with_absence(
        self, inspection: InspectWorkspace, host: str, request: Configuring, settings: Settings
    ) -> InspectWorkspace:
        """Say whether the session's host is away, and whether the session can do without it."""
        if not self._tools.uses_workspace:
            if_away = "move"
        elif request.inherits or (request.current and settings.workspace == request.workspace):
            if_away = "keep"  # The workspace's permission rules are known, so another host cannot loosen them.
        else:
            if_away = None
        status = await LastSeen(self._logs.segments.store, "").status(host)
        return inspection.model_copy(
            update={"host_is_away": status.is_away or None, "if_away": if_away, "root": request.root}
        )


def _price_of(model: str, own: Mapping[str, Price]) -> Price | None:
    """The price of a million tokens. It is scaled up from a thousand, to avoid the higher rates for long requests."""
    read, written = (prices.cost(model, one, own) for one in (Usage(input_tokens=1000), Usage(output_tokens=1000)))
    return None if read is None or written is None else Price(input=read * 1000, output=written * 1000)


def _price_warnings(settings: Settings, before: Settings | None, own: Mapping[str, Price]) -> list[str]:
    """Warn when a session first uses a model whose provider is in the price tables, but whose figures are missing."""
    model = settings.model or ""
    if not prices.is_listed_provider(model) or (before and before.model == model):
        return []
    gaps = [] if prices.is_priced(model, own) else ["its cost is not counted"]
    if not (settings.context_window or prices.context_window(model)):
        gaps.append(f"its window is taken as {DEFAULT_CONTEXT_WINDOW:,} tokens. Set context_window (--context-window)")
    return [f"the price tables lack figures for {model}, so {' and '.join(gaps)}"] if gaps else []
