"""A session without Temporal. It drives the workflow's own step loop, and plays the part of the activities.

The test plays the model, the operation manager and the clock. Every step passes through its JSON, and every request
through the checks of `simulation_rules`.
"""

import itertools
import json
from collections import Counter
from contextlib import contextmanager
from copy import copy
from typing import ClassVar

from dawam.session.calls.operations import Outcome, Result
from dawam.session.commands import (
    Ask,
    Check,
    Configure,
    Decisions,
    Failure,
    HookCommand,
    Instructions,
    Operate,
    Preview,
    ReviewedResult,
    Rewind,
    Verdict,
)
from dawam.session.context.conversation import asked_model, configuration_of
from dawam.session.context.messages import Image, ToolCall
from dawam.session.context.sizes import CHARACTERS_PER_TOKEN
from dawam.session.coordinator import Opening
from dawam.session.errors import UsageError
from dawam.session.hooks.asking import ResultReview, Review
from dawam.session.hooks.asking import request_for as request_for_hooks
from dawam.session.hooks.protocol import Decision
from dawam.session.inputs.pending import Prefetched
from dawam.session.log.forks import current_branch, fork_beside, rewind, with_lasting_settings
from dawam.session.log.items import Responded, used_ids
from dawam.session.settings.configuration import WorkspaceInfo
from dawam.session.settings.fields import Settings
from dawam.session.settings.resolving import Configuring, Resolver
from dawam.session.state import State
from dawam.session.status import Status
from dawam.session.step_loop import Step, StepLoop
from dawam.session.subagents.protocol import Diff
from dawam.session.text import clean
from dawam.session.turns.asking import Compacting, failure_of, with_omission, with_remedies
from dawam.session.turns.output_schema import check_answer
from dawam.session.turns.remedies import remedied, request_for
from dawam.translators.registry import Registry
from dawam.translators.tools.bash import BashTranslator
from dawam.translators.tools.files import ViewImageTranslator
from dawam.translators.tools.in_workflow import CancelTranslator

from .simulation_rules import Sent, check_complete, check_prefix, check_valid, signatures

BUILT_IN = (BashTranslator(), CancelTranslator(), ViewImageTranslator())
WORKSPACE_INFO = WorkspaceInfo(host="host-1", workspace="/workspace")


def call(name, arguments=None, /, **fields):
    """A call as the model writes it."""
    return ToolCall(name=name, arguments=json.dumps(fields) if arguments is None else arguments)


def image(name, size=1000):
    return Image(blob=f"blobs/{name}", media_type="image/png", size=size, name=name)


class Simulation:
    offer: ClassVar = {}
    """Further arguments of the worker's Resolver."""

    def __init__(self, *translators, policy=None, unopened=False, hooks=None, **settings):
        """If `unopened`, the first input opens it, as with signal-with-start."""
        self.step_loop = StepLoop(Registry())
        self.deploy(*BUILT_IN, *translators, policy=policy, hooks=hooks)
        self.log, self.now, self.workspace_info = [], 1_700_000_000.0, WORKSPACE_INFO
        self.requests = []
        """The requests of the model's turns. Requests for summaries are left out."""
        self.starts = Counter()
        """How often each call had an operation sent to a host."""
        self.slow_worker = False
        """Whether settings, checks and forks wait for `worker_answers`."""
        self._dispatched, self._turn, self._batching, self._ids = set(), None, False, itertools.count(1)
        self._ended = set()
        self.outgoing = []
        """The signals that it has sent."""
        self.events, self._blobs = [], {}
        """What `on_event` is told."""
        self.step_loop.opening = Opening(settings=settings)
        if not unopened:
            self._run()

    # The senders

    def signal(self, text):
        self.step_loop.pending_inputs.add(text)
        self._run()

    def send(self, payload, id=None, type="external-input", **fields):
        id = id or f"input-{next(self._ids)}"
        self.signal(json.dumps({"id": id, "type": type, "payload": payload, **fields}))
        return id

    def control(self, action, id=None, **fields):
        return self.send({"action": action, **fields}, id, "control")

    # The model

    def model_says(self, text, *calls, **fields):
        """End the request in flight with a response, and give the ids of its calls."""
        assert self.asking, "no request is in flight"
        context, made = self._turn.context, self.state.calls.made
        calls = [ToolCall(name=clean(one.name), arguments=clean(one.arguments)) for one in calls]
        size = context.characters + len(text) + sum(len(one.arguments) for one in calls)
        defaults = {"tokens": size // CHARACTERS_PER_TOKEN, "replay": signatures(context)[-1], "report": context.report}
        response = Responded(model=self._turn.model, text=clean(text) or None, calls=calls or None, **defaults | fields)
        self._end(self._only(Ask), response)
        return [f"call{made + number:05}" for number in range(1, len(calls) + 1)]

    def model_calls(self, *calls, **fields):
        """A string is a Bash command."""
        calls = [call("Bash", command=one) if isinstance(one, str) else one for one in calls]
        return self.model_says("", *calls, **fields)

    def model_fails(self, message="the key is wrong", kind="permanent", cause="setup"):
        """A transient error stands for one that has outlasted `retry_for`, unless recovery skips the retries."""
        was_retried = kind == "transient" and not (cause and self.state.turns.recovery.has_used_retries)
        failure = failure_of(message, kind, cause, was_retried=was_retried)
        if self.compacting:
            self._end(self._only(Ask), with_omission(failure, self._turn))
        else:
            self._end(self._only(Ask), with_remedies(failure, self._window, self._turn.context))

    def provider_refuses(self, message="E1234", cause="content"):
        """The cause `size` is an overflow."""
        self.model_fails(message, *(("overflow", None) if cause == "size" else ("permanent", cause)))

    def model_summarizes(self, summary="the summary", failure=None, usage=None):
        assert self.compacting, "no compaction is in flight"
        plan = self._turn
        item = plan.finish(None if failure else summary, failure) if plan.request else plan.finish()
        paid = {"usage": usage, "estimated_tokens": None if usage else 1} if plan.request else {}
        self._end(self._only(Ask), item.model_copy(update=paid))

    # The workers and the clock

    def deploy(self, *translators, policy=None, hooks=None, **defaults):
        """From here on, the worker has just these tools, this policy, these hooks' names and these defaults."""
        self.defaults = Settings(**{"model": "test:first", "max_turns": 200, "retry_for": 0} | defaults)
        self.step_loop.tools = Registry(translators, policy or {}, self.defaults.system_prompt, hooks=hooks)

    def finish(self, call_id, text="done", exit_code=0):
        self.end(call_id, Outcome(output={"text": text, "exit_code": exit_code}))

    def end(self, call_id, result, index=0):
        """End one of the call's operations that are under way."""
        self._end([key for key, work in self._of(Operate).items() if work.call_id == call_id][index], result)

    def confirm_cancels(self):
        while self.cancelling:
            self.end(self.cancelling[0], Outcome(state="cancelled"))

    def worker_answers(self, failure=None):
        key, command = next(iter(self._of(Configure | Check | Rewind).items()))
        self._end(key, Failure(message=failure) if failure else self._carry_out(command))

    def hooks_answer(self, text=None, **decision):
        """End the first review. `text` is the instructions, or replaces a result."""
        key, command = next(iter(self._of(HookCommand).items()))
        request = self.asked_of_hooks
        if isinstance(request, Review):
            result = Decisions(by_id=dict.fromkeys(request.subjects, Decision(**decision)))
        elif isinstance(request, ResultReview):
            outcomes = [self._blobs[one] if isinstance(one, str) else one for one in request.outcomes]
            own = self.step_loop.tools.format(request.call.tool, outcomes)
            result = ReviewedResult(result=Result(text=text) if text else own)
        else:
            result = Instructions(text=text)
        self._end(key, Failure(message=decision["refusal"]) if decision.get("failed") else result)
        return command

    def advance(self, seconds):
        until = self.now + seconds
        while (due := self.step_loop.due) and due <= until and self.now < until:
            self.now = max(due, self.now + 0.001)
            self._run()
        self.now = max(self.now, until)

    @contextmanager
    def at_once(self):
        """All that happens inside reaches the coordinator in one step."""
        self._batching = True
        yield
        self._batching = False
        self._run()

    def roll_over(self):
        """A new run knows only the stored state, and starts again what that wants."""
        old, self.step_loop = self.step_loop, StepLoop(self.step_loop.tools)
        self.step_loop.state = State.model_validate_json(old.state.trimmed().to_json())
        self.step_loop.opening = old.opening
        self.step_loop.pending_inputs.put_first(pending.text for pending in old.pending_inputs.unread)
        self._run()

    def resume(self, **settings):
        """A start by a client, as after a terminate."""
        self.step_loop.opening = Opening(settings=settings)
        self.roll_over()

    def fork_beside(self, at, **settings):
        child = copy(self)
        child.log, child.step_loop = [item for item in self.log if item.seq <= at], StepLoop(self.step_loop.tools)
        child.requests, child.starts = [sent for sent in self.requests if sent.turn <= at], Counter()
        child._dispatched, child.outgoing = set(), []
        settings = with_lasting_settings(self.state, settings)
        draft = fork_beside(child.log, "parent", settings, "dawam", self.now, self.state)
        child.log += draft.items
        child.step_loop.state = draft.state
        child.roll_over()
        return child

    # What can be seen

    @property
    def state(self):
        return self.step_loop.state

    @property
    def asking(self):
        return any(not ask.compaction for ask in self._of(Ask).values())

    @property
    def compacting(self):
        return next((ask.compaction for ask in self._of(Ask).values()), None)

    @property
    def summary_request(self):
        return self._turn.request

    @property
    def last_request(self):
        return self.requests[-1]

    @property
    def running(self):
        return [work.call_id for work in self._of(Operate).values() if not work.cancel]

    @property
    def cancelling(self):
        return [work.call_id for work in self._of(Operate).values() if work.cancel]

    @property
    def awaits_worker(self):
        return bool(self._of(Configure | Check | Rewind))

    @property
    def asked_of_hooks(self):
        command = next(iter(self._of(HookCommand).values()), None)
        return command and request_for_hooks(command, self.state, "root", self.step_loop.under_review)

    @property
    def status(self):
        return Status.of(self.state)

    def answer(self, id):
        answer = self.state.inputs.answer(id)
        return answer.state, answer.text

    def items(self, kind):
        return [item for item in self.log if item.kind == kind]

    # The workflow

    def _run(self):
        while not self._batching:
            self._step()
            self.step_loop.drop_unwanted()
            for key, command in self.step_loop.start_wanted().items():
                self._start(key, command)
            if not self.step_loop.has_work:
                return

    def _step(self):
        inputs, prefetch = self.step_loop.next_inputs(None)
        prefetched = Prefetched()
        if prefetch:
            seen, whole = tuple(used_ids(self.log)), State.of(self.log) if prefetch.awaited else None
            answers = {id: whole.inputs.answer(id) for id in prefetch.awaited or () if id in seen}
            prefetched = Prefetched(seen=seen, answers=answers or None)
        step, _ = self.step_loop.decide(inputs, prefetched, self.now, "dawam", lambda: f"operation-{next(self._ids)}")
        recorded = Step.model_validate_json(step.to_json())
        assert recorded.items == step.items, "an item changed on its way through JSON"
        assert [item.seq for item in step.items] == [self.state.seq + 1 + n for n in range(len(step.items))]
        recorded = recorded.model_copy(update={"items": tuple(map(self._kept_apart, recorded.items))})
        self.events += [one.notification.event for one in recorded.events or ()]
        self.step_loop.commit(recorded)
        self.log += recorded.items
        self.outgoing += recorded.outgoing or ()
        self._ended = set()

    def _kept_apart(self, item):
        if item.kind != "outcome-review" or not item.outcome:
            return item
        self._blobs[blob := f"hooks/{item.seq}"] = item.outcome
        return item.model_copy(update={"outcome": None, "blob": blob})

    def _start(self, key, command):
        match command:
            case Ask():
                self._ask(command)
            case Operate(open_operation=open_operation, cancel=False) if (
                open_operation.id,
                open_operation.since,
            ) not in self._dispatched:
                self._dispatched.add((open_operation.id, open_operation.since))
                self.starts[command.call_id] += 1
            case Configure() | Check() | Rewind() if not self.slow_worker:
                self._report(key, self._carry_out(command))
            case Preview() if not self.slow_worker:
                self._report(key, Diff(state="whole", text=f"+{command.open_operation.operation.file}"))

    def _end(self, key, result):
        self._report(key, result)
        self._run()

    def _report(self, key, result):
        self._ended = self._ended | {key}
        self.step_loop.ended(key, result)

    def _of(self, kind):
        under_way = self.step_loop.under_way.items()
        return {key: command for key, command in under_way if isinstance(command, kind) and key not in self._ended}

    def _only(self, kind):
        (key,) = self._of(kind)
        return key

    # The activities

    def _ask(self, ask):
        branch = [item for item in current_branch(self.log) if item.seq <= self.state.turns.current.seq]
        keep_from = next((item.keep_from for item in reversed(branch) if item.kind == "compaction"), 0)
        self._window = window = [item for item in branch if item.seq >= keep_from]
        configuration = configuration_of(window)
        if self.state.turns.current.seq == self.state.seq:
            assert configuration == self.state.configuration, "the request is made under stale settings"
        if ask.compaction:
            self._turn = Compacting.of(ask.compaction, self.state).plan(window)
            if self._turn.request:
                check_valid(self._turn.request)
            return
        self._turn = sent = Sent(
            window[-1].seq,
            asked_model(window, configuration),
            request_for(window),
            configuration.settings,
            window[-1].remedies,
        )
        check_valid(sent.context)
        check_complete(sent, remedied(window))
        if self.requests and self.last_request.turn == sent.turn:
            assert sent == self.last_request, "a retry sends something else"
        else:
            check_prefix(self.requests, sent, branch)
            self.requests.append(sent)

    def _carry_out(self, command):
        if isinstance(command, Check):
            answer, problem = check_answer(command.reply, command.output_schema)
            return Verdict(answer=answer, problem=problem)
        if isinstance(command, Rewind):
            kept = [item for item in self.log if item.seq <= command.seq]
            return rewind(State.of(kept), kept)
        tools, request = self.step_loop.tools, Configuring.of(command, self.state)
        known = [one.name for one in tools.definitions]
        resolver = Resolver(self.defaults, tools.definitions, tools.deploy, known=known, **self.offer)
        try:
            choice = resolver.choose(request)
            found = {
                "host": request.host or self.workspace_info.host,
                "workspace": choice.settings.workspace or WORKSPACE_INFO.workspace,
            }
            workspace_info = self.workspace_info.model_copy(update=found)
            if request.agent:
                request, _ = resolver.as_agent(request, workspace_info)
                choice = resolver.choose(request)
            return resolver.resolve(request, choice, workspace_info, None)
        except UsageError as error:
            return Failure(message=str(error))


def working(*translators, **options):
    """A session whose first request, for the input `task`, is in flight."""
    session = Simulation(*translators, **options)
    session.send("Do the task", id="task")
    return session
