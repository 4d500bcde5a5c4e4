"""Resolving a session's settings against what this worker has."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from pydantic import ValidationError
from temporalio import activity

from ..session.budget import DEFAULT_CONTEXT_WINDOW
from ..session.errors import UsageError
from ..session.events import Failure, Resolution
from ..session.messages import ToolDefinition
from ..session.prompt import system_prompt
from ..session.record import explain
from ..session.settings import Configuration, Settings, Site
from ..store.blobs import BlobStore
from ..workflows.payloads import Activity, Configuring, Survey
from .heartbeat import heartbeating
from .host import Host, mark_of
from .llm import prices
from .llm.providers import Providers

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
        defaults: Settings,
        tools: Sequence[ToolDefinition],
        expose: Sequence[str] | None,
        known: Collection[str],
        rules: Collection[str],
        providers: Providers,
        host: Host | None,
        store: BlobStore,
    ) -> None:
        """`expose` limits the tools of MCP servers, which are not known until a site is surveyed.

        `known` has the names of the other tools, exposed or not, and `rules` the patterns of the host's policy.
        """
        self._defaults = defaults
        self._tools = tools
        self._expose = expose
        self._known = known
        self._rules = rules
        self._providers = providers
        self._host = host
        self._store = store

    @activity.defn(name=Activity.CONFIGURE)
    async def configure(self, request: Configuring) -> Resolution | Survey | Failure:
        """Resolve the settings, or ask for a survey first if the workspace is on another host."""
        try:
            with heartbeating():
                settings = self._merge(request)
                if request.site and await self._store.get(mark_of(request.site.host)) is None:
                    raise UsageError(_OTHER_STORE)
                site = request.site or await self._survey(request, settings)
                return self._resolve(request, settings, site) if isinstance(site, Site) else site
        except UsageError as error:
            return Failure(message=str(error))

    def _merge(self, request: Configuring) -> Settings:
        current = request.current.model_dump() if request.current else {}
        chosen = {name: value for name, value in (current | request.patch).items() if value is not None}
        try:
            settings = Settings.model_validate(self._defaults.model_dump(exclude_none=True) | chosen)
        except ValidationError as error:
            raise UsageError(f"wrong settings: {explain(error)}") from None
        if not settings.model:
            raise UsageError(NO_MODEL)
        self._providers.resolve(settings.model)
        if settings.max_cost and not prices.is_priced(settings.model):
            raise UsageError(f"the price of {settings.model} is unknown, so max_cost cannot be kept. Use max_tokens")
        if settings.output_schema is not None:
            check_schema(settings.output_schema)
        return settings

    async def _survey(self, request: Configuring, settings: Settings) -> Site | Survey | Failure:
        moved = request.current is None or request.current.operations_queue != settings.operations_queue
        host = None if moved else request.host
        survey = Survey(queue=settings.operations_queue, host=host, workspace=settings.workspace)
        if settings.operations_queue:
            return survey
        if self._host is None:
            raise UsageError("this worker runs no operations. Name a queue for them with --operations-queue")
        return await self._host.look(survey) if host in (None, self._host.id) else survey

    def _resolve(self, request: Configuring, settings: Settings, site: Site) -> Resolution:
        assert settings.model and settings.max_turns and settings.retry_for is not None
        exposed = {tool.name: tool for tool in self._tools}
        for tool in site.tools:
            if self._expose is None or any(fnmatchcase(tool.name, pattern) for pattern in self._expose):
                exposed.setdefault(tool.name, tool)
        warnings = list(site.warnings)
        if unknown := [name for name in settings.tools or () if name not in exposed]:
            problem = (
                f"this worker exposes no tool {', '.join(map(repr, unknown))}. It has: {', '.join(exposed) or 'none'}"
            )
            if "tools" in request.patch:
                raise UsageError(problem)
            warnings.append(problem)
        known = [*self._known, *(tool.name for tool in site.tools)]
        if problem := misspelt_rules(request.patch.get("approvals") or (), known):
            raise UsageError(problem)
        if problem := misspelt_rules([*self._rules, *(settings.approvals or ())], known):
            warnings.append(problem)
        tools = tuple(tool for name, tool in exposed.items() if settings.tools is None or name in settings.tools)
        configuration = Configuration(
            settings=settings.model_copy(update={"workspace": site.workspace}),
            model=settings.model,
            system=system_prompt(settings, site, tools),
            tools=tools,
            workspace=site.workspace,
            context_window=settings.context_window or prices.context_window(settings.model) or DEFAULT_CONTEXT_WINDOW,
            max_turns=settings.max_turns,
            retry_for=settings.retry_for,
        )
        return Resolution(configuration=configuration, host=site.host, warnings=tuple(warnings))


def misspelt_rules(rules: Iterable[str], known: Collection[str]) -> str:
    """What to say of rules that name no tool, and so leave open the one that was meant. A glob may match none."""
    unknown = [rule for rule in rules if rule not in known and not set(rule) & set("*?[")]
    names = ", ".join(map(repr, unknown))
    return names and f"there is no tool {names} for an approval rule. There are: {', '.join(known)}"


def check_schema(schema: dict[str, object]) -> None:
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UsageError(f"output_schema is not a JSON Schema: {error.json_path}: {error.message[:300]}") from None
