"""The Ask activity, which takes a position in the log, asks the model, and returns the item that records its reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from dawam.activities.credentials import Credentials
from dawam.activities.hooks.base import Refuse
from dawam.activities.hooks.calling import HookCaller, HookError
from dawam.activities.hooks.requests import HookedRequest
from dawam.activities.log.journal import Journal
from dawam.activities.spans import Spans
from dawam.session.budget.spending import RESERVED_ATTEMPTS
from dawam.session.budget.spent import Estimate
from dawam.session.commands import Failure
from dawam.session.context.builder import Context, ContextBuilder
from dawam.session.context.conversation import asked_model, configuration_of
from dawam.session.context.digests import request_digest
from dawam.session.context.messages import Reply, Request, ToolCall
from dawam.session.errors import StoreUnavailableError
from dawam.session.hooks.protocol import SessionInfo
from dawam.session.log.items import Compacted, Item, Responded, Turn
from dawam.session.settings.configuration import Configuration
from dawam.session.subagents.protocol import root_id
from dawam.session.text import clean, clean_json
from dawam.session.turns.asking import Compacting, failure_of, with_omission, with_remedies
from dawam.session.turns.remedies import request_for
from dawam.store.blobs.base import BlobStore
from dawam.store.live.channel import Channel
from dawam.workflows.payloads import Activity, AskRequest

from .attempt import MOST_LOST, PROVIDER_ERROR, Attempt, earlier_counts
from .base import ProviderError
from .events import is_watched
from .live_request import LiveRequest
from .providers import Providers
from .requests import build_request, counted_usage, describe, hiding_bugs, priced

_LONGEST_TOOL_NAME = 256


@dataclass(frozen=True)
class _Asking:
    """What one execution of Ask has worked out before it builds its request."""

    model: str
    """The session's own model, or a fallback."""
    configuration: Configuration
    attempt: Attempt
    session: SessionInfo


class Model:
    def __init__(
        self,
        journal: Journal,
        store: BlobStore,
        providers: Providers,
        build_context: ContextBuilder,
        credentials: Credentials,
        channel: Channel,
        hooks: HookCaller,
    ) -> None:
        self._hooks = hooks
        self._journal = journal
        self._store = store
        self._providers = providers
        self._build_context = build_context
        self._credentials = credentials
        self._spans = Spans(credentials)
        self._channel = channel

    @activity.defn(name=Activity.ASK)
    async def ask(self, request: AskRequest) -> Responded | Compacted | Failure:
        attempt = Attempt(await earlier_counts(), skip_retries=bool(request.skip_retries))
        if attempt.lost >= MOST_LOST:
            message = f"the worker died or stalled during each of {attempt.lost} attempts, so no further one is sent"
            return Failure(message=message, attempts=attempt.count - 1, cut_off=attempt.cut_off)
        if request.budgeted and attempt.cut_off >= RESERVED_ATTEMPTS:
            message = attempt.error or "the worker died or stalled during the request"
            return Failure(
                message=message, attempts=attempt.count - 1, cut_off=attempt.cut_off, down=True, may_retry=True
            )
        live = LiveRequest(self._channel, attempt)
        is_watched.set(live.needs_each_word)
        try:
            with live.running():
                return _with_attempts(await self._ask(request, live), attempt)
        except BaseException:
            self._journal.partial_replies.discard(live)
            raise

    async def _ask(self, request: AskRequest, live: LiveRequest) -> Responded | Compacted | Failure:
        attempt = live.attempt
        try:
            if request.session:
                self._hooks.require()
            items = await self._journal.window(request)
            # Items that were recorded after this turn began belong to the next turn.
            while not isinstance(turn := items[-1], Turn):
                items.pop()
            live.begin(turn.number)
            self._journal.partial_replies.add(live)
            configuration = configuration_of(items)
            asking = _Asking(
                asked_model(items, configuration), configuration, attempt, request.session or _session_of(configuration)
            )
            if request.compacting:
                return await self._compact(items, request.compacting, asking)
            return await self._respond(items, asking)
        except (ApplicationError, RPCError, StoreUnavailableError) as error:
            is_provider_retry = isinstance(error, ApplicationError) and error.type == PROVIDER_ERROR
            if not is_provider_retry:
                attempt.mark_not_sent()
            raise
        except Exception as error:
            return Failure(message=describe(error, self._credentials))

    async def _respond(self, items: Sequence[Item], asking: _Asking) -> Responded | Failure:
        with hiding_bugs("the context builder", self._credentials, asking.session.id):
            model, context = asking.model, request_for(items, self._build_context)
        reply, digest = await self._complete(context, asking, summary=False)
        if isinstance(reply, Failure):
            return with_remedies(reply, items, context).model_copy(update={"digest": digest})
        calls = tuple(
            ToolCall(name=clean(call.name)[:_LONGEST_TOOL_NAME], arguments=clean(call.arguments))
            for call in reply.calls
        )
        usage, counted = counted_usage(context, reply)
        return Responded(
            model=model,
            text=clean(reply.text) or None,
            calls=calls or None,
            stop=None if reply.stop == "end" else reply.stop,
            replay=clean_json(reply.replay),
            usage=usage,
            cost=reply.cost,
            tokens=counted.input_tokens + counted.output_tokens,
            report=context.report,
            digest=digest,
        )

    async def _compact(self, items: Sequence[Item], compacting: Compacting, asking: _Asking) -> Compacted | Failure:
        plan = compacting.plan(items)
        if plan.request is None:
            return plan.finish()
        reply, digest = await self._complete(plan.request, asking, summary=True)
        if isinstance(reply, Failure):
            return with_omission(reply, plan).model_copy(update={"digest": digest})
        summary = "" if reply.stop == "refusal" else clean(reply.text).strip()
        usage, counted = counted_usage(plan.request, reply)
        paid = {
            "usage": usage,
            "cost": reply.cost,
            "estimated_tokens": None if usage else counted.input_tokens + counted.output_tokens,
        }
        return plan.finish(summary, "the model wrote no summary").model_copy(update=paid | {"digest": digest})

    async def _complete(self, context: Context, asking: _Asking, *, summary: bool) -> tuple[Reply | Failure, str]:
        settings, session = asking.configuration.settings, asking.session.id
        request = await build_request(context, asking.model, settings, session, self._store, summary=summary)
        digest = request_digest(request)
        return await self._try(request, context, asking, summary), digest

    async def _try(self, request: Request, context: Context, asking: _Asking, summary: bool) -> Reply | Failure:
        attempt = asking.attempt
        send = partial(self._send, context, asking, summary)
        hooked = HookedRequest(self._hooks, request, send, self._credentials)
        used = 0
        try:
            if not self._hooks.has("around_request"):
                return await send(request, True, self._credentials)
            reply, used = await hooked.run(asking.session), 1
            return reply if reply.cost is not None else priced(reply, context, asking.model, self._providers.prices)
        except (Refuse, HookError) as error:
            return self._hooks.failure(error, hooked.credentials)
        except ProviderError as error:
            message = describe(error, hooked.credentials)
            if (error.was_cut_off or attempt.text) and not hooked.replies:
                attempt.mark_broken()
            may_be_caused_by_request = error.cause is not None
            if error.kind != "transient" or (attempt.skip_retries and may_be_caused_by_request):
                return failure_of(message, error.kind, error.cause)
            retry_for = asking.configuration.retry_for
            attempt.raise_to_retry(message, error.retry_after, retry_for)
            wait = f"The provider asks for a wait of {error.retry_after:.0f} s. " if error.retry_after else ""
            advice = f"{wait}Another try would pass the {retry_for:g} s that --retry-for allows"
            return failure_of(f"{message}\n{advice}", error.kind, error.cause, was_retried=True)
        finally:
            # A reply that the hook has thrown away is billed all the same.
            attempt.discarded = len(hooked.replies[used:])

    async def _send(
        self, context: Context, asking: _Asking, summary: bool, request: Request, live: bool, credentials: Credentials
    ) -> Reply:
        adapter, _ = self._providers.resolve(asking.model)
        # A compaction's summary is not shown as live text.
        on_text = asking.attempt.add_text if live and not summary else lambda _: None
        complete = partial(adapter.complete, request, on_text)
        spans = self._spans if credentials is self._credentials else Spans(credentials)
        with hiding_bugs("the adapter", credentials, asking.session.id):
            reply = await spans.chat(asking.session.id, asking.attempt.turn, request.provider, request, complete)
        return priced(reply, context, asking.model, self._providers.prices)


def _session_of(configuration: Configuration) -> SessionInfo:
    """For a request that was scheduled before the session had hooks."""
    session, settings = activity.info().workflow_id or "", configuration.settings
    return SessionInfo(id=session, root=root_id(session), labels=settings.labels or {}, context=settings.context)


def _with_attempts(result: Responded | Compacted | Failure, attempt: Attempt) -> Responded | Compacted | Failure:
    """Add the counts of attempts. Each attempt that was cut off is assumed to have cost as much as the finished one."""
    counts: dict[str, object] = {"attempts": attempt.count if attempt.count > 1 else None}
    match result:
        case Failure():
            counts |= {"cut_off": attempt.cut_off or None, "text": None if result.by_hook else attempt.text or None}
        case Responded() if attempt.cut_off:
            counts["cut_off"] = Estimate(tokens=result.tokens, cost=result.cost or 0) * attempt.cut_off
        case Compacted(usage=usage) if attempt.cut_off:
            tokens = usage.input_tokens + usage.output_tokens if usage else result.estimated_tokens
            counts["cut_off"] = Estimate(tokens=tokens or 0, cost=result.cost or 0) * attempt.cut_off
    return result.model_copy(update=counts)
