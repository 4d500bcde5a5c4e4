"""A session without Temporal. It drives the core as the workflow, its runner and the model activity do.

The test plays the model, the operation manager and the clock. Every item passes through its JSON, and every request
through the checks of `simulation_rules`.
"""

import itertools
import json
from collections import Counter
from contextlib import contextmanager
from copy import copy

from pydantic import ValidationError

from dawam.session import inbox
from dawam.session.budget import CHARACTERS_PER_TOKEN, DEFAULT_CONTEXT_WINDOW
from dawam.session.compaction import plan_compaction
from dawam.session.context import build_context
from dawam.session.conversation import configuration_of
from dawam.session.coordinator import Coordinator, deadline, is_new
from dawam.session.events import Ask, Configure, Event, Failure, Operate, Resolution, Rewind, commands
from dawam.session.forks import current_branch, fork_beside, rewind
from dawam.session.items import Responded, input_id
from dawam.session.messages import Image, ToolCall
from dawam.session.operations import Outcome
from dawam.session.prompt import system_prompt
from dawam.session.record import explain
from dawam.session.settings import Configuration, Settings, Site
from dawam.session.state import State
from dawam.session.status import Status
from dawam.session.text import clean
from dawam.store.segments import parse_items
from dawam.translators.bash import BashTranslator
from dawam.translators.cancel import CancelTranslator
from dawam.translators.registry import Registry
from dawam.translators.view_image import ViewImageTranslator

from .simulation_rules import Sent, check_complete, check_prefix, check_valid, signatures

BUILT_IN = (BashTranslator(), CancelTranslator(), ViewImageTranslator())
SITE = Site(host="host-1", workspace="/workspace")


def call(name, arguments=None, /, **fields):
    """A call as the model writes it."""
    return ToolCall(name=name, arguments=json.dumps(fields) if arguments is None else arguments)


def image(name, size=1000):
    return Image(blob=f"blobs/{name}", media_type="image/png", size=size, name=name)


class Simulation:
    def __init__(self, *translators, policy=None, **settings):
        self.tools = Registry([*BUILT_IN, *translators], policy or {})
        self.state, self.log, self.now = State(), [], 1_700_000_000.0
        self.requests = []
        """For the model's turns. Those for summaries are not among them."""
        self.starts = Counter()
        """How often each call had an operation sent to a host."""
        self.slow_worker = False
        """Whether settings and forks wait for `worker_answers`."""
        self._opening, self._mail, self._events, self._under_way = settings, [], [], {}
        self._dispatched, self._turn, self._batching, self._ids = set(), None, False, itertools.count(1)
        self._run()

    # The senders

    def signal(self, text):
        self._mail.append(inbox.read(text))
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
        context, made = self._turn.context, self.state.calls_made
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

    def model_fails(self, message="the provider is down", overflow=False):
        self._end(self._only(Ask), Failure(message=message, overflow=overflow))

    def model_summarizes(self, summary="the summary", failure=None, usage=None):
        assert self.compacting, "no compaction is in flight"
        plan = self._turn
        item = plan.finish(None if failure else summary, failure) if plan.request else plan.finish()
        self._end(self._only(Ask), item.model_copy(update={"usage": usage}))

    # The workers and the clock

    def finish(self, call_id, text="done", exit_code=0):
        self.end(call_id, Outcome(output={"text": text, "exit_code": exit_code}))

    def end(self, call_id, result, index=0):
        """End one of the call's operations that are under way."""
        self._end([key for key, work in self._of(Operate).items() if work.call_id == call_id][index], result)

    def confirm_cancels(self):
        while self.cancelling:
            self.end(self.cancelling[0], Outcome(state="cancelled"))

    def worker_answers(self, failure=None):
        key, command = next(iter(self._of(Configure | Rewind).items()))
        self._end(key, Failure(message=failure) if failure else self._carry_out(command))

    def advance(self, seconds):
        until = self.now + seconds
        while (due := deadline(self.state)) and due <= until and self.now < until:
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
        self.state, self._under_way = State.model_validate_json(self.state.trimmed().to_json()), {}
        self._run()

    def resume(self, **settings):
        """A start by a client, as after a terminate."""
        self._opening = settings
        self.roll_over()

    def fork_beside(self, at, **settings):
        child = copy(self)
        child.log = [item for item in self.log if item.seq <= at]
        child.state = State.of(child.log)
        child.requests, child.starts = [sent for sent in self.requests if sent.turn <= at], Counter()
        child._mail, child._events, child._dispatched, child._opening = [], [], set(), None
        child._record(fork_beside(child.state, "parent", settings, "dawam", self.now).items)
        child.roll_over()
        return child

    # What can be seen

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
        return bool(self._of(Configure | Rewind))

    @property
    def status(self):
        return Status.of(self.state)

    def answer(self, id):
        answer = self.state.answer(id)
        return answer.state, answer.text

    def items(self, kind):
        return [item for item in self.log if item.kind == kind]

    # The workflow

    def _run(self):
        while not self._batching:
            self._step()
            wanted = commands(self.state)
            self._under_way = {key: command for key, command in self._under_way.items() if key in wanted}
            for key, command in wanted.items():
                if key not in self._under_way:
                    self._under_way[key] = command
                    self._start(key, command)
            if not (self._events or (self._mail and self.state.takes_mail)):
                return

    def _step(self):
        state, events = self.state, self._events
        mail = list(self._mail) if state.takes_mail else []
        seen = {input_id(item) for item in self.log} if state.forgetful else ()
        coordinator = Coordinator(state, self.now, self.tools, lambda: f"operation-{next(self._ids)}")
        brings_news = any(is_new(state, one, seen) and not isinstance(one, inbox.Malformed) for one in mail)
        if brings_news if state.closed else self._opening is not None:
            coordinator.open("dawam", self._opening or {})
            self._opening = None
        self._events = []
        del self._mail[: coordinator.step(events, mail, seen)]
        self._record(coordinator.items)

    def _record(self, items):
        recorded = parse_items(b"\n".join(item.to_json() for item in items))
        assert recorded == items, "an item changed on its way through JSON"
        for item in recorded:
            assert item.seq == self.state.seq + 1
            self.state.apply(item)
            self.log.append(item)

    def _start(self, key, command):
        match command:
            case Ask():
                self._ask(command)
            case Operate(job=job, cancel=False) if (job.operation.id, job.since) not in self._dispatched:
                self._dispatched.add((job.operation.id, job.since))
                self.starts[command.call_id] += 1
            case Configure() | Rewind() if not self.slow_worker:
                self._events.append(Event(self._under_way.pop(key), self._carry_out(command)))

    def _end(self, key, result):
        self._events.append(Event(self._under_way.pop(key), result))
        self._run()

    def _of(self, kind):
        return {key: command for key, command in self._under_way.items() if isinstance(command, kind)}

    def _only(self, kind):
        (key,) = self._of(kind)
        return key

    # The activities

    def _ask(self, ask):
        branch = [item for item in current_branch(self.log) if item.seq <= self.state.turn.seq]
        keep_from = next((item.keep_from for item in reversed(branch) if item.kind == "compaction"), 0)
        window = [item for item in branch if item.seq >= keep_from]
        configuration = configuration_of(window)
        if self.state.turn.seq == self.state.seq:
            assert configuration == self.state.configuration, "the request is made under stale settings"
        if ask.compaction:
            calls = [f"- {call_id} {one.tool}: {one.preview}" for call_id, one in self.state.calls.items()]
            self._turn = plan_compaction(window, ask.compaction, self.state.tokens, calls)
            if self._turn.request:
                check_valid(self._turn.request)
            return
        self._turn = sent = Sent(window[-1].seq, configuration.model, build_context(window))
        check_valid(sent.context)
        check_complete(sent, window)
        if self.requests and self.last_request.turn == sent.turn:
            assert sent == self.last_request, "a retry sends something else"
        else:
            check_prefix(self.requests, sent, branch)
            self.requests.append(sent)

    def _carry_out(self, command):
        if isinstance(command, Rewind):
            return rewind(State.of(item for item in self.log if item.seq <= command.seq))
        current = self.state.configuration.settings.model_dump() if self.state.configuration else {}
        chosen = {name: value for name, value in (current | command.patch).items() if value is not None}
        try:
            settings = Settings.model_validate({"model": "test:first", "max_turns": 200} | chosen)
        except ValidationError as error:
            return Failure(message=f"wrong settings: {explain(error)}")
        tools = [tool for tool in self.tools.definitions if settings.tools is None or tool.name in settings.tools]
        configuration = Configuration(
            settings=settings,
            model=settings.model,
            system=system_prompt(settings, SITE, tools),
            tools=tools,
            workspace=SITE.workspace,
            context_window=settings.context_window or DEFAULT_CONTEXT_WINDOW,
            max_turns=settings.max_turns,
            retry_for=0,
        )
        return Resolution(configuration=configuration, host=self.state.host or SITE.host, warnings=())


def working(*translators, **options):
    """A session whose first request, for the input `task`, is in flight."""
    session = Simulation(*translators, **options)
    session.send("Do the task", id="task")
    return session
