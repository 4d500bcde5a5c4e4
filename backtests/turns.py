"""Asking a session's recorded turns again, each from its recorded prefix, and comparing the replies.

The order keeps the provider's cache warm. A session's turns go one after another, since each request extends the one
before it. Sessions go side by side, but of those that share a prompt and tools, one request goes first alone.

Each reply is saved as it comes, so a run that is killed goes on where it was: see `store/log/saved_replies.py`.
"""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from dawam.activities.hooks.base import Refuse
from dawam.activities.llm import prices
from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.providers import Providers
from dawam.activities.llm.requests import build_request, describe, hiding_bugs
from dawam.session.context import sizes
from dawam.session.context.builder import Context
from dawam.session.context.digests import parts_of, request_digest
from dawam.session.context.messages import Reply, Usage
from dawam.session.errors import DawamError, UsageError
from dawam.session.hooks.asking import session_info
from dawam.session.hooks.protocol import SessionInfo
from dawam.session.log.items import Responded, Turn
from dawam.session.replay.deploys import own_moments
from dawam.session.replay.differences import Difference, how_replies_differ, reply_as_text, reply_of
from dawam.session.replay.turns import PastTurn
from dawam.session.settings.configuration import Configuration
from dawam.session.text import digest
from dawam.store.log import saved_replies
from dawam.store.log.saved_replies import SavedReply

from .deploy import NewWorker
from .recordings import Recording
from .report import Report, Totals
from .sending import Budget, Question, Sender

Judge = Callable[[Reply, Reply], bool | Awaitable[bool]]
"""Whether a new reply means the same as the recorded one, which comes first."""

_SETTINGS = {"effort", "max_output_tokens", "output_schema"}


class ProviderDownError(DawamError):
    """A request failed for a cause that has nothing to do with its content."""


@dataclass(frozen=True)
class _Again:
    """One request that asks a recorded turn again."""

    key: str
    turn: PastTurn
    response: Responded
    session: SessionInfo
    model: str
    configuration: Configuration
    usage: Usage
    """An estimate."""
    kept: tuple[str, ...]
    """The settings for which the worker was given another default, and which the session's sender chose."""


class Turns:
    def __init__(
        self,
        worker: NewWorker,
        providers: Providers,
        report: Report,
        *,
        same: Judge | None,
        at_once: int,
        on_wait: Callable[[str], None],
    ) -> None:
        self._worker = worker
        self._backtest = worker.digest
        self._connection = worker.setup.connection
        self._providers = providers
        self._report = report
        self._same = same
        self._budget = Budget(report)
        self._sender = Sender(worker, providers, self._budget, at_once, on_wait)
        self._first_requests: dict[tuple[str, ...], asyncio.Event] = {}
        """By the model, and the digests of the prompt and the tools: set once their first request has ended."""
        self._last_turns: dict[tuple[str | None, str], int] = {}
        """A session may go on after its estimate was made. Its later turns are not asked."""
        self.models: set[str] = set()

    async def estimate(self, recording: Recording) -> None:
        """Add the session's turns to the report's plan. Raises DawamError."""
        report, store = self._report, self._connection.store
        turns, unpaid = list(self._requests(recording)), []
        saved = {
            key: await saved_replies.read(store, key)
            for key in await saved_replies.keys(store, recording.session, self._backtest)
        }
        for requests in turns:
            report.changes.update(_changes(requests[0]))
            report.kept.update(requests[0].kept)
            for one in requests:
                if (found := saved.get(one.key)) and found.reply:
                    self._budget.learn(self._cost(one) or 0, found.reply.cost or 0)
                else:
                    unpaid.append(one)
        for one in unpaid:
            report.estimate = report.estimate.add(one.usage, self._cost(one), 0)
            self.models.add(one.model)
        report.turns += len(turns)
        report.requests += len(unpaid)
        report.saved += sum(map(len, turns)) - len(unpaid)
        report.spent += sum(one.spent for one in saved.values() if one)
        if turns:
            self._last_turns[recording.export, recording.session] = turns[-1][0].turn.turn.number

    def check_models(self) -> None:
        """Refuse to start if a model cannot be asked, or a budget could not be kept."""
        for model in sorted(self.models):
            self._providers.resolve(model)
            if self._report.budget and not prices.is_priced(model, self._providers.prices):
                raise UsageError(f"the price of {model} is unknown, so no budget can be kept. Give it in DAWAM_PRICES")

    async def ask(self, recording: Recording) -> AsyncIterator[Difference | None]:
        """Yield a value for each turn, which is None if the reply is as before. Raises DawamError or StoppedError."""
        if not (last := self._last_turns.get((recording.export, recording.session))):
            return
        for requests in self._requests(recording):
            if requests[0].turn.turn.number > last:
                return
            # If one of the two fails, the other has been paid for, and must still be saved.
            replies = await asyncio.gather(*(self._reply(one, recording) for one in requests), return_exceptions=True)
            for error in replies:
                if isinstance(error, BaseException):
                    raise error
            yield await self._compare(requests[0], recording, *(one for one in replies if isinstance(one, Reply | str)))

    async def delete_saved(self) -> None:
        for _, session in self._last_turns:
            await self._delete_saved(session)

    def _requests(self, recording: Recording) -> Iterator[list[_Again]]:
        """For each turn that got a reply: its request under the change, and then that of the baseline, if any."""
        started = None
        for item, state, chosen in own_moments(recording.items, recording.inherited):
            if isinstance(item, Turn) and state.configuration:
                self._worker.require_hook(state, "around_request")
                new = self._worker.under(recording, state, chosen)[0].configuration
                info = session_info(state, recording.session).model_copy(update={"backtest": True})
                started = item, state.configuration, new, info, chosen.intersection(self._worker.given)
            elif isinstance(item, Responded) and started:
                turn, old, new, info, own = started
                assert new
                in_effect = new.settings.model_dump(mode="json", include=set(own))
                kept = tuple(name for name, value in in_effect.items() if value != self._worker.given[name])
                past, asked = PastTurn(recording.items, turn, item), turn.model or old.model
                variants = [(new, asked if new.model == old.model else new.model, False)]
                variants += [(old, asked, True)] if self._report.baseline else []
                yield [
                    _Again(
                        saved_replies.key_of(info.id, self._backtest, digest(repr((turn.seq, turn.at, is_baseline)))),
                        past,
                        item,
                        info,
                        model,
                        configuration,
                        _estimate(item, old, configuration),
                        kept,
                    )
                    for configuration, model, is_baseline in variants
                ]

    async def _reply(self, again: _Again, recording: Recording) -> Reply | str:
        """The model's reply, or the provider's reason for refusing this request."""
        build, credentials = self._worker.setup.options.context_builder, self._worker.setup.credentials
        with hiding_bugs("the context builder", credentials, recording.session):
            context = again.turn.context_under(again.configuration, build)
        settings = again.configuration.settings
        request = await build_request(context, again.model, settings, recording.session, recording.blobs)
        sent = request_digest(request)
        saved = await saved_replies.read(self._connection.store, again.key)
        if saved and saved.reply and saved.digest == sent:
            return saved.reply

        async def save(spent: float, reply: Reply | None = None) -> None:
            record = SavedReply(labels=recording.labels, at=time.time(), digest=sent, reply=reply, spent=spent)
            await self._connection.store.put(again.key, record.to_json())
            await self._require_session(recording)

        await self._require_session(recording)
        retry_for = self._worker.setup.defaults.retry_for or 0
        question = Question(request, again.session, self._cost(again) or 0, retry_for, save)
        question.spent, parts = saved.spent if saved else 0, parts_of(sent)
        try:
            reply = await self._ask_in_turn(question, (again.model, parts["system"], parts["tools"]))
        except Refuse as refusal:
            raise DawamError(f"turn {again.turn.turn.number}: {self._worker.hooks.reason(refusal)}") from None
        except ProviderError as error:
            if error.kind == "transient" or error.cause == "setup":
                raise ProviderDownError(f"turn {again.turn.turn.number}: {describe(error, credentials)}") from None
            return describe(error, credentials)
        await save(question.spent, reply)
        return reply

    async def _ask_in_turn(self, question: Question, prefix: tuple[str, ...]) -> Reply:
        if first := self._first_requests.get(prefix):
            await first.wait()
            return await self._sender.ask(question)
        first = self._first_requests[prefix] = asyncio.Event()
        try:
            return await self._sender.ask(question)
        finally:
            first.set()

    async def _require_session(self, recording: Recording) -> None:
        """A removal hides a session before it lists what to delete. So either it sees a reply, or this sees it."""
        if not recording.export:
            head = await self._connection.logs.segments.head(recording.session)
            if head is None or head.is_empty:
                await self._delete_saved(recording.session)
                raise DawamError("it was removed while the backtest ran")

    async def _delete_saved(self, session: str) -> None:
        for key in await saved_replies.keys(self._connection.store, session, self._backtest):
            await self._connection.store.delete(key)

    async def _compare(
        self, again: _Again, recording: Recording, new: Reply | str, baseline: Reply | str | None = None
    ) -> Difference | None:
        report, recorded = self._report, reply_of(again.response)
        kind = await self._how_it_differs(recorded, new)
        baseline_kind = None if baseline is None else await self._how_it_differs(recorded, baseline)
        report.compared += 1
        # A refusal uses no tokens, so its turn would tilt the totals.
        if isinstance(new, Reply) and not isinstance(baseline, str):
            usage = _estimate(again.response, again.configuration, again.configuration)
            _count(report.recorded, recorded.model_copy(update={"usage": recorded.usage or usage}), None)
            _count(report.changed, new, kind)
            if report.baseline and baseline:
                _count(report.baseline, baseline, baseline_kind)
        if kind is None:
            return None
        return Difference(
            session=recording.session,
            turn=again.turn.turn.number,
            kind=kind,
            before=reply_as_text(recorded),
            after=_as_text(new),
            baseline=_as_text(baseline) if baseline and baseline_kind else None,
            export=recording.export,
        )

    async def _how_it_differs(
        self, recorded: Reply, reply: Reply | str
    ) -> Literal["calls", "answer", "refused"] | None:
        if isinstance(reply, str):
            return "refused"
        if (kind := how_replies_differ(recorded, reply)) is None or self._same is None:
            return kind
        verdict = self._same(recorded, reply)
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
        if not isinstance(verdict, bool):
            raise TypeError(f"same must return True or False, not {type(verdict).__name__}")
        return None if verdict else kind

    def _cost(self, again: _Again) -> float | None:
        return prices.cost(again.model, again.usage, self._providers.prices)


def _estimate(response: Responded, old: Configuration, new: Configuration) -> Usage:
    """The recorded usage, with nothing cached, and with what the prompt and the tools have grown by."""
    written = len(response.text or "") + sum(len(call.arguments) for call in response.calls or ())
    output = response.usage.output_tokens if response.usage else written // sizes.CHARACTERS_PER_TOKEN
    before, after = (Context(one.system, (), one.tools).characters for one in (old, new))
    growth = (after - before) // sizes.CHARACTERS_PER_TOKEN
    return Usage(input_tokens=max(response.tokens - output + growth, 1), output_tokens=output)


def _changes(again: _Again) -> list[str]:
    old, new = again.turn.configuration, again.configuration
    differs = {
        f"model ({new.model})": old.model != new.model,
        "system prompt": old.system != new.system,
        "tools": old.comparable_tools != new.comparable_tools,
        "settings": old.settings.model_dump(include=_SETTINGS) != new.settings.model_dump(include=_SETTINGS),
    }
    return [name for name, does in differs.items() if does]


def _count(totals: Totals, reply: Reply, kind: str | None) -> None:
    totals.usage = totals.usage.add(reply.usage, reply.cost, 0)
    totals.other_calls += kind == "calls"
    totals.other_answers += kind == "answer"


def _as_text(reply: Reply | str) -> str:
    return reply_as_text(reply) if isinstance(reply, Reply) else f"refused: {reply}"
