"""Every release opens and replays what earlier ones stored. `generate.py` makes a set."""

import shutil
from pathlib import Path

import pytest
from stored.replaying import REGISTRIES, REGISTRY_CASES, replayer, runs
from temporalio.workflow import NondeterminismError

from dawam import Answer, Settings
from dawam.session.coordinator import Opening
from dawam.session.settings.resolving import Configuring
from dawam.session.state import State
from dawam.workflows.payloads import Activity, AskRequest, OperationRequest, Position, RunStart
from support.durable import echo

pytestmark = pytest.mark.parametrize(
    "folder", sorted(path.parent for path in Path(__file__).parent.glob("*/histories")), ids=lambda path: path.name
)


ARGUMENTS = {
    Activity.OPEN: Opening,
    Activity.SEAL: RunStart,
    Activity.REWIND: Position,
    Activity.CONFIGURE: Configuring,
    Activity.ASK: AskRequest,
    Activity.OPERATE: OperationRequest,
}


@pytest.mark.parametrize("registry", REGISTRY_CASES)
async def test_histories_replay(folder, registry):
    async def each():
        for history in runs(folder):
            yield history

    results = await replayer(folder, REGISTRIES[registry]).replay_workflows(each(), raise_on_replay_failure=False)
    assert results.replay_failures == {}


async def test_replay_notices_a_workflow_that_does_something_else(folder):
    (history,) = runs(folder, "idle")
    scheduled = [event.activity_task_scheduled_event_attributes.activity_type for event in history.events]
    next(kind for kind in scheduled if kind.name == Activity.OPERATE).name = "Other"
    with pytest.raises(NondeterminismError, match="Other"):
        await replayer(folder).replay_workflow(history)


async def test_item_of_an_unknown_version_in_a_history_is_named(folder):
    (history,) = runs(folder, "idle")
    marker = next(event for event in history.events if event.HasField("marker_recorded_event_attributes"))
    (payload,) = marker.marker_recorded_event_attributes.details["result"].payloads
    payload.data = payload.data.replace(b'"v":1', b'"v":99')
    with pytest.raises(Exception, match="a log item has version 99; supported: 1"):
        await replayer(folder).replay_workflow(history)


async def test_histories_decode_to_their_logs_and_their_activities_arguments(rig, folder):
    reader = rig.client._logs.history

    async def state(session):
        events = [event for history in runs(folder, session) for event in history.events]
        return State.of([item for event in events for item in await reader.items(event)])

    assert (await state("idle")).idle
    assert [call.held for call in (await state("mid-call")).calls.open.values()] == [False]
    assert [call.held for call in (await state("awaiting-approval")).calls.open.values()] == [True]
    assert [call.held for call in (await state("carried-over")).calls.open.values()] == [True]
    assert (await state("rolled-over")).closed == "stop"
    assert len(runs(folder, "rolled-over")) > 1 and len(runs(folder, "carried-over")) > 1
    decoded = set()
    for event in (event for history in runs(folder) for event in history.events):
        if name := (scheduled := event.activity_task_scheduled_event_attributes).activity_type.name:
            decoded.add(type(await reader.decode(scheduled.input.payloads, ARGUMENTS[name])))
    assert decoded == set(ARGUMENTS.values())


@pytest.fixture
async def own_server(rig):
    """Every release's sessions have the same ids, so they cannot share a server."""
    async with rig.own_server():
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("own_server")
async def test_stored_sessions_and_an_export_go_on_under_other_defaults(rig, folder):
    shutil.copytree(folder / "store", rig.home / "store", dirs_exist_ok=True)
    (rig.home / "operations").mkdir()
    (rig.home / "operations" / "host-id").write_text("stored")
    await rig.client.restore(folder / "export.zip", session=rig.session)
    rig.provider.script = echo

    async def request_of(session):
        before = await rig.client.log(session, abandoned=True)
        assert await rig.client.wait(session, "first") == Answer(state="answered", text="re: First")
        await rig.client.ask(session, "Now", settings=Settings(workspace=str(rig.workspace)))
        assert (await rig.client.log(session, abandoned=True))[: len(before)] == before
        return rig.provider.requests[-1]

    changed = {"expose": ["Cancel"], "defaults": Settings(system_prompt="Changed")}
    async with await rig.worker(task_queue="stored", **changed), await rig.worker(**changed):
        for session in ("rolled-over", rig.session):
            seen = await request_of(session)
            assert [text for text in seen.user_texts if text in ("First", "Look", "Now")] == ["First", "Look", "Now"]
            assert sum(message.images for message in seen.messages) == 1
        assert (await request_of("forked")).user_texts == ["First", "Kept", "Now"]
        assert (await request_of("forked-beside")).user_texts == ["First", "Now"]
        summary, *_, kept, now = (await request_of("compacted")).user_texts
        assert ("A summary." in summary, kept, now) == (True, "Kept", "Now")
