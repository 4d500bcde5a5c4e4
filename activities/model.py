"""The model activity: one turn, from a position in the log to the item that records its response."""

import random
import time
from collections.abc import Sequence
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from ..session import budget
from ..session.compaction import plan_compaction
from ..session.context import Context, ContextBuilder
from ..session.conversation import configuration_of
from ..session.errors import DawamError, StoreUnavailableError
from ..session.events import Failure
from ..session.items import Compacted, Item, Responded, Turn
from ..session.messages import AssistantMessage, Reply, Request, ToolCall
from ..session.settings import Configuration
from ..session.text import clean, clean_json, shorten
from ..store.blobs import BlobStore, get_blob, session_key
from ..workflows.payloads import Activity, Compacting, Progress, Question
from .credentials import Credentials
from .heartbeat import heartbeating
from .journal import Journal
from .llm import prices
from .llm.base import ProviderError
from .llm.providers import Providers

_LIVE_TEXT = 12_000
_HEARTBEATS_A_SECOND = 60
_SLOWEST_INTERVAL = 0.6


class _Attempt:
    """One try at a turn. Its heartbeats carry the text so far to followers, and the failures so far to the next try."""

    def __init__(self) -> None:
        info = activity.info()
        earlier = Progress.model_validate(info.heartbeat_details[0]) if info.heartbeat_details else None
        self.turn = earlier.turn if earlier else 0
        self._number = info.attempt
        self._failures = earlier.failures if earlier else 0
        self._failing_since = earlier.failing_since if earlier else None
        self._text, self._offset = "", 0

    def add_text(self, piece: str) -> None:
        self._text += piece
        if len(self._text) > _LIVE_TEXT:
            self._offset += len(self._text) - _LIVE_TEXT // 2
            self._text = self._text[-_LIVE_TEXT // 2 :]

    def progress(self) -> Progress:
        return Progress(
            turn=self.turn,
            attempt=self._number,
            text=clean(self._text),
            offset=self._offset,
            failures=self._failures,
            failing_since=self._failing_since,
        )

    def retry(self, message: str, retry_after: float | None, retry_for: float) -> None:
        """Have Temporal try again, unless that would pass the budget.

        The budget is kept here and not as a timeout, which would also count long replies and time with no worker.
        """
        now = time.time()
        self._failing_since = self._failing_since or now
        elapsed = now - self._failing_since
        backoff = min(0.5 * 2 ** min(self._failures, 10), max(8, min(elapsed / 10, 60))) * random.uniform(0.75, 1)
        delay = max(backoff if retry_after is None else retry_after, 0.1)
        if elapsed + delay <= retry_for:
            self._failures, self._text, self._offset = self._failures + 1, "", 0
            activity.heartbeat(self.progress().model_copy(update={"error": message, "retry_at": now + delay}))
            raise ApplicationError(message, type="ProviderError", next_retry_delay=timedelta(seconds=delay)) from None


class Model:
    def __init__(
        self,
        journal: Journal,
        store: BlobStore,
        providers: Providers,
        build_context: ContextBuilder,
        credentials: Credentials,
        stream_interval: float,
    ) -> None:
        self._journal = journal
        self._store = store
        self._providers = providers
        self._build_context = build_context
        self._credentials = credentials
        self._stream_interval = stream_interval
        self._in_flight = 0

    @activity.defn(name=Activity.ASK)
    async def ask(self, question: Question) -> Responded | Compacted | Failure:
        attempt = _Attempt()
        self._in_flight += 1
        try:
            with heartbeating(self._interval, attempt.progress):
                items = await self._journal.window(question)
                # What was recorded after the turn began belongs to the next.
                while not isinstance(turn := items[-1], Turn):
                    items.pop()
                attempt.turn = turn.number
                if question.compacting:
                    return await self._compact(items, question.compacting, attempt)
                return await self._respond(items, attempt)
        except (ApplicationError, RPCError, StoreUnavailableError):
            raise
        except Exception as error:
            return Failure(message=self._describe(error), overflow=getattr(error, "kind", None) == "overflow")
        finally:
            self._in_flight -= 1

    def _interval(self) -> float:
        """Many streams at once heartbeat less often each, or they would take a core of the server."""
        return max(self._stream_interval, min(self._in_flight / _HEARTBEATS_A_SECOND, _SLOWEST_INTERVAL))

    async def _respond(self, items: Sequence[Item], attempt: _Attempt) -> Responded:
        configuration, context = configuration_of(items), self._build_context(items)
        reply = await self._complete(configuration, context, attempt, summary=False)
        calls = tuple(ToolCall(name=clean(call.name)[:256], arguments=clean(call.arguments)) for call in reply.calls)
        usage = reply.usage if reply.usage and reply.usage.input_tokens else None
        written = len(reply.text) + sum(len(call.arguments) for call in calls)
        estimate = 0 if usage else (context.characters + written) // budget.CHARACTERS_PER_TOKEN
        return Responded(
            model=configuration.model,
            text=clean(reply.text) or None,
            calls=calls or None,
            stop=None if reply.stop == "end" else reply.stop,
            replay=clean_json(reply.replay),
            usage=usage,
            cost=prices.cost(configuration.model, usage) if usage else None,
            tokens=usage.input_tokens + usage.output_tokens if usage else estimate,
            report=context.report,
        )

    async def _compact(self, items: Sequence[Item], compacting: Compacting, attempt: _Attempt) -> Compacted:
        configuration = configuration_of(items)
        plan = plan_compaction(items, compacting.cause, compacting.tokens, compacting.open_calls)
        if plan.request is None:
            return plan.finish()
        try:
            reply = await self._complete(configuration, plan.request, attempt, summary=True)
        except ProviderError as error:
            return plan.finish(failure=self._describe(error))
        summary = "" if reply.stop == "refusal" else clean(reply.text).strip()
        cost = prices.cost(configuration.model, reply.usage) if reply.usage else None
        return plan.finish(summary, "the model wrote no summary").model_copy(
            update={"usage": reply.usage, "cost": cost}
        )

    async def _complete(
        self, configuration: Configuration, context: Context, attempt: _Attempt, *, summary: bool
    ) -> Reply:
        adapter, model = self._providers.resolve(configuration.model)
        settings = configuration.settings
        blobs = {
            image.blob
            for message in context.messages
            if not isinstance(message, AssistantMessage)
            for image in message.images
        }
        request = Request(
            model=model,
            system=context.system,
            messages=context.messages,
            tools=context.tools,
            effort=settings.effort,
            max_output_tokens=settings.max_output_tokens,
            output_schema=None if summary else settings.output_schema,
            cache_key=session_key(activity.info().workflow_id or ""),
            images={blob: await get_blob(self._store, blob) for blob in blobs},
        )
        try:
            return await adapter.complete(request, (lambda _: None) if summary else attempt.add_text)
        except ProviderError as error:
            if error.kind != "transient":
                raise
            attempt.retry(self._describe(error), error.retry_after, configuration.retry_for)
            asked = f"The provider asks for a wait of {error.retry_after:.0f} s. " if error.retry_after else ""
            advice = f"{asked}Another try would pass the {configuration.retry_for:g} s that --retry-for allows"
            raise ProviderError(f"{error}\n{advice}") from None

    def _describe(self, error: Exception) -> str:
        message = str(error) if isinstance(error, DawamError) else f"{type(error).__name__}: {error}"
        return shorten(clean(self._credentials.redact(message)), 4000)
