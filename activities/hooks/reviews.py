"""The activities that ask the hooks `on_input`, `instructions`, `before_call` and `after_call`.

Each returns a decision even if its hook fails, so Temporal retries one only if its worker dies or has no hooks.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from temporalio import activity

from dawam.activities.heartbeat import heartbeating, slow_interval
from dawam.activities.workspace.placing import text_for_model, text_share
from dawam.session.calls.operations import Outcome, Result, cause_of, file_of
from dawam.session.calls.tools import Tools
from dawam.session.commands import Decisions, Failure, Instructions, ReviewedResult, withheld
from dawam.session.errors import BlobError, StoreUnavailableError
from dawam.session.hooks.asking import ResultReview, Review, Subject
from dawam.session.hooks.protocol import Call, Decision, SessionInfo
from dawam.session.settings.fields import Settings
from dawam.session.text import clean
from dawam.store.blobs.base import BlobStore
from dawam.workflows.payloads import MOST_FILE_TEXT, Activity

from .base import Hold, Refuse
from .calling import HookCaller, HookError

_LONGEST_INSTRUCTIONS = 100_000


class Reviewer:
    def __init__(self, hooks: HookCaller, store: BlobStore, tools: Tools, defaults: Settings) -> None:
        self._hooks = hooks
        self._store = store
        self._tools = tools
        self._defaults = defaults

    @activity.defn(name=Activity.REVIEW)
    async def review(self, review: Review) -> Decisions:
        self._hooks.require()
        with heartbeating(slow_interval):
            # One after the other, so that a hook which keeps a count sees the calls in their order.
            return Decisions(by_id={key: await self._decide(subjects) for key, subjects in review.subjects.items()})

    async def _decide(self, subjects: Sequence[Subject]) -> Decision:
        hold = None
        for subject in subjects:
            try:
                content, session = await self._content(subject), self._whole(subject.session)
                await self._hooks.call(subject.hook, content, session=session, returns=None)
            except StoreUnavailableError:
                raise
            except BlobError:
                return Decision(refusal="the store has lost a file of this input. Send it again", failed=True)
            except Hold as objection:
                hold = self._hooks.reason(objection)
            except (Refuse, HookError) as error:
                return Decision(refusal=self._hooks.reason(error), failed=isinstance(error, HookError) or None)
        return Decision(hold=hold)

    async def _content(self, subject: Subject) -> str | Call:
        """An input's text includes all that the model can be shown of its files. Its tools may yet change."""
        if not subject.files:
            return subject.content
        share = text_share(subject.files, MOST_FILE_TEXT)
        return "".join(
            [str(subject.content), *[await text_for_model(self._store, one, share) for one in subject.files]]
        )

    def _whole(self, session: SessionInfo) -> SessionInfo:
        """A session's first input is reviewed before any worker has filled in its defaults."""
        filled: dict[str, Any] = {"labels": session.labels or dict(self._defaults.labels or {})}
        if session.context is None:
            filled["context"] = self._defaults.context
        return session.model_copy(update=filled)

    @activity.defn(name=Activity.INSTRUCTIONS)
    async def instructions(self, session: SessionInfo) -> Instructions | Failure:
        self._hooks.require()
        try:
            with heartbeating(slow_interval):
                text = await self._hooks.call("instructions", session=session, returns=str) or ""
            if len(text) > _LONGEST_INSTRUCTIONS:
                raise HookError(f"the hook instructions may return {_LONGEST_INSTRUCTIONS:,} characters at most")
        except (Refuse, HookError) as error:
            return self._hooks.failure(error)
        return Instructions(text=clean(text).strip() or None)

    @activity.defn(name=Activity.REVIEW_RESULT)
    async def review_result(self, review: ResultReview) -> ReviewedResult:
        self._hooks.require()
        with heartbeating(slow_interval):
            outcomes = await asyncio.gather(*map(self._load, review.outcomes))
            result = self._tools.format(review.call.tool, outcomes)
            reviewed = ReviewedResult(result=result, cause=cause_of(outcomes), file=file_of(outcomes))
            try:
                other = await self._hooks.call(
                    "after_call", review.call, reviewed.for_hook, session=review.session, returns=Result
                )
            except (Refuse, HookError) as error:
                other = withheld(self._hooks.reason(error))
        return reviewed if other is None or other == reviewed.for_hook else reviewed.replaced_by(other)

    async def _load(self, outcome: Outcome | str) -> Outcome:
        if isinstance(outcome, Outcome):
            return outcome
        if (data := await self._store.get(outcome)) is None:
            return Outcome(state="lost", error="The call ran, but the store has lost its result.")
        return Outcome.model_validate_json(data)
