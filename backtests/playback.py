"""Playing an export to the worker of `dawam.testing.serving`, with a `Player` for each session of its tree.

A recorded result takes the place of the Operate activity. So the worker's real translators, rules and hooks judge each
call, and only the work itself is left out.
"""

import asyncio
import contextvars
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from dawam.activities.heartbeat import heartbeating
from dawam.activities.llm.base import ProviderError
from dawam.activities.tools.images.attachments import Image
from dawam.client import building
from dawam.client.client import Client
from dawam.session.calls.operations import Outcome, Result, Wait, Work
from dawam.session.commands import ReviewedResult
from dawam.session.context.messages import Reply, ToolDefinition
from dawam.session.errors import UsageError
from dawam.session.hooks.asking import ResultReview
from dawam.session.inputs import inbox
from dawam.session.inputs.content import placeholder
from dawam.session.inputs.state import Answer
from dawam.session.log import items as log
from dawam.session.replay.differences import Difference
from dawam.session.replay.script import Script, Send
from dawam.session.settings.fields import Settings
from dawam.session.settings.restrictions import CallRules
from dawam.session.subagents.protocol import child_id
from dawam.store.blobs.files import File, joined
from dawam.store.log.archive import Export
from dawam.store.log.segments import blobs_in
from dawam.tools import Agent, Tool
from dawam.translators.base import plain_result
from dawam.translators.policy.decision import Judge
from dawam.translators.registry import Registry
from dawam.translators.tools.builtin import Toolbox
from dawam.workers.kind import WorkerKind
from dawam.workflows.payloads import Activity, OperationRequest

from .player import Player, Sending

_RECORDED = "dawam/recorded"
_asked_at = contextvars.ContextVar[int]("asked_at")
"""In the Ask activity: the seq of its position in the log, which an adapter is not told."""

logger = logging.getLogger("dawam")


@dataclass(frozen=True)
class Played:
    """How a recording went in a test."""

    session: str
    answers: list[Answer]
    """One for each input that was sent. It is `waiting` if a call lacks a decision or a result in the recording."""
    differences: list[Difference]
    """The calls that are now held, that now run unasked, or that have another result."""


class Playback(Interceptor):
    def __init__(self, path: Path, run_tools: bool | Collection[str]) -> None:
        self._export = Export(path)
        self._script = Script(self._export.log(self._export.root))
        items = [item for items in self._export.logs.values() for item in items]
        self._configurations = [one.configuration for one in items if one.kind == "settings" and one.configuration]
        self._definitions = {tool.name: tool for one in self._configurations for tool in one.tools if not tool.client}
        self._result_blobs = blobs_in([item for item in items if item.kind == "result"])
        if not isinstance(run_tools, bool) and (isinstance(run_tools, str) or set(run_tools) - set(self._definitions)):
            raise UsageError(f"run_tools is True, False, or a list of some of: {', '.join(self._definitions)}")
        self._running = set(self._definitions if run_tools is True else run_tools or ())
        self._client: Client | None = None
        self._players: dict[str, Player] = {}
        self._tasks: list[asyncio.Task[Any]] = []
        self._stand_ins: set[str] = set()
        self._differences: list[Difference] = []
        self._is_stuck = asyncio.Event()
        self._is_playing = False
        self._error: BaseException | None = None

    @property
    def inputs(self) -> list[building.Message]:
        return [self._message(send) for send in self._script.sends if send.items]

    # What `serving` needs

    def kind(self, kind: WorkerKind) -> WorkerKind:
        return replace(kind, interceptors=[self], registry_type=_Registry)

    def options(self, given: dict[str, Any], *, has_mcp_servers: bool) -> dict[str, Any]:
        """If the test gives no tools, or no MCP servers, the recorded ones get stand-ins, and so do agents."""
        own, built_in = given.get("tools", ()), Toolbox([]).known
        lacking = [
            tool
            for name, tool in self._definitions.items()
            if name not in self._running and (not has_mcp_servers if tool.route else not (own or name in built_in))
        ]
        self._stand_ins = {tool.name for tool in lacking}
        options: dict[str, Any] = {
            "tools": [*own, *(Tool(_StandIn(tool.model_copy(update={"route": None}))) for tool in lacking)]
        }
        if not (own or "expose" in given):
            options["expose"] = list(self._definitions)
        if not (own or "agents" in given):
            agents = {agent.name: agent for one in self._configurations for agent in one.agents or ()}
            options["agents"] = [Agent(name, description=agent.description) for name, agent in agents.items()]
        return given | options

    @asynccontextmanager
    async def attached(self, client: Client) -> AsyncIterator[None]:
        self._client, self._players, self._tasks = client, {}, []
        for key in self._result_blobs:
            if (data := await self._export.get(key)) is not None:
                await client._connection.store.put(key, data)
        try:
            yield
        finally:
            self._client = None
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._error:
            raise self._error

    async def reply(self) -> Reply | ProviderError:
        if self._client is None:
            raise UsageError("a model that is made from an export works only inside dawam.testing.serving")
        return await (await self._this_player()).reply(_asked_at.get())

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Activities(next, self)

    # Playing

    async def play(self, client: Client, session: str | None) -> Played:
        session, sent = session or self._export.root, list[str]()
        if client is not self._client:
            raise UsageError("play needs the client that dawam.testing.serving gives for this model")
        if session in self._players:
            raise UsageError(f"the session {session!r} has been played. Give this one another id, with session=")
        self._differences, self._is_stuck, self._is_playing = [], asyncio.Event(), True

        async def send(one: Send) -> None:
            sent.append(one.id)
            message: inbox.Input = building.control(inbox.Continue(), one.id, settings=one.settings)
            if one.items:
                settings, upload = Settings.model_validate(one.settings), partial(client._upload, session)
                message = await building.from_message(
                    self._message(one), one.id, None, settings, one.overrides, upload, interim=one.interim or None
                )
            await client._deliver(session, message)

        player = self._begin(session, self._export.root, self._script, send)
        ends = [asyncio.create_task(event.wait()) for event in (player.has_ended, self._is_stuck)]
        self._tasks += ends
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if self._error:
            raise self._error
        answers = [await client.answer(session, input_id) for input_id in sent]
        answers = [Answer(state="waiting") if one.state == "pending" else one for one in answers]
        return Played(session, answers, list(self._differences))

    async def outcome(self, request: OperationRequest) -> Outcome | None:
        """What the recording has for an operation. None if it is to run."""
        assignment = request.assignment
        recorded = await (await self._this_player()).recorded_call(assignment.operation.id)
        # An approval to leave the sandbox was given for another machine, and for one time.
        if recorded.call.name in self._running and not assignment.operation.unsandboxed:
            return None
        if request.cancel:
            return Outcome(state="cancelled", output={_RECORDED: Result(text="Cancelled.").model_dump()})
        if assignment.in_background:
            await asyncio.Event().wait()
        if recorded.waits or recorded.own_result is None:
            return Outcome(wait=Wait(on="result", what="its recorded result"))
        output = {_RECORDED: recorded.own_result.model_dump(mode="json")}
        return Outcome(output=output, runs_on=recorded.runs_on or None)

    async def reviewed(self, review: ResultReview) -> ReviewedResult | None:
        """A recorded result must not pass `after_call` twice. None if the hook is to be asked."""
        recorded = await (await self._this_player()).recorded_call(review.call.call_id)
        is_recorded = recorded.waits or recorded.call.name not in self._running
        if is_recorded and recorded.was_reviewed and (result := recorded.own_result):
            return ReviewedResult(result=result)
        return None

    async def _this_player(self) -> Player:
        """The player for the session of the activity that calls this."""
        session = activity.info().workflow_id or ""
        if session in self._players:
            return self._players[session]
        above, _, call_id = session.rpartition("/")
        if above not in self._players:
            return self._begin(session, self._export.root, self._script, None)
        parent = self._players[above]
        call = await parent.recorded_call(call_id)
        items = self._export.logs.get(recorded := child_id(parent.recorded, call.call.id))
        return self._begin(session, recorded, Script(items) if items else Script.giving(call.result), None)

    def _begin(self, session: str, recorded: str, script: Script, send: Sending | None) -> Player:
        assert self._client
        player = Player(self._client, session, recorded, script, send, self._found, partial(self._stuck, session))

        async def run() -> None:
            try:
                await player.run()
            except ExceptionGroup as errors:
                self._error = self._error or errors.exceptions[0]
                self._is_stuck.set()

        self._players[session] = player
        self._tasks.append(asyncio.create_task(run(), context=contextvars.Context()))
        return player

    def _stuck(self, session: str) -> None:
        if not (self._is_playing or self._is_stuck.is_set()):
            logger.warning("a call of %r awaits a decision or a result that the recording lacks. Give it one", session)
        self._is_stuck.set()

    def _found(self, difference: Difference) -> None:
        # A stand-in does not know which of its calls need approval.
        if not (difference.kind == "unasked" and difference.call and difference.call.name in self._stand_ins):
            self._differences.append(difference)

    def _message(self, send: Send) -> building.Message:
        text = "\n\n".join(item.reason if isinstance(item, log.Crashed) else item.text for item in send.items)
        attached: dict[str, list[Image | File]] = defaultdict(list)
        for item in send.items:
            for image in log.images_of(item):
                attached[placeholder("Image", image.name)].append(Image(self._blob(image.blob), image.name))
            for file in log.files_of(item):
                data = joined(map(self._blob, file.chunks))
                attached[placeholder("File", file.name)].append(File(data, file.name, file.media_type))
        if not attached:
            return text
        # Each goes back in the place of its placeholder, which sending it adds again.
        parts = [attached[line].pop(0) if attached.get(line) else line for line in text.split("\n")]
        return [*parts, *(one for others in attached.values() for one in others)]

    def _blob(self, key: str) -> bytes:
        if (data := self._export.blob(key)) is None:
            raise UsageError("the export lacks an image or a file of an input, which its store had lost")
        return data


class _Activities(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, playback: Playback) -> None:
        super().__init__(next)
        self._playback = playback

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        recorded: Outcome | ReviewedResult | None = None
        match activity.info().activity_type:
            case Activity.ASK:
                _asked_at.set(input.args[0].seq)
            case Activity.OPERATE:
                with heartbeating():
                    recorded = await self._playback.outcome(input.args[0])
            case Activity.REVIEW_RESULT:
                recorded = await self._playback.reviewed(input.args[0])
        return recorded or await super().execute_activity(input)


class _Registry(Registry):
    """The log has a call's result, and not the outcomes that its translator made the result from."""

    def format(self, tool: str, outcomes: Sequence[Outcome]) -> Result:
        output = outcomes[0].output
        if isinstance(output, dict) and _RECORDED in output:
            return Result.model_validate(output[_RECORDED])
        return super().format(tool, outcomes)

    def _judge(self, restrictions: CallRules) -> Judge:
        """Without a sandbox, a plan would refuse most of the recorded commands. A test must pass on any machine."""
        has_to_pretend = restrictions.get("plan") and not restrictions.get("sandbox")
        return super()._judge(restrictions | {"sandbox": "default"} if has_to_pretend else restrictions)


@dataclass(frozen=True)
class _StandIn:
    definition: ToolDefinition

    def translate(self, arguments: dict[str, Any]) -> list[Work]:
        return [Work(type=_RECORDED)]

    def format(self, outcomes: Sequence[Outcome]) -> Result:
        return plain_result(outcomes)
