"""A session that a caller starts has a folder of its own, and cannot read those of other callers."""

import json

import pytest

from support.rig import until
from support.sandbox import needs_sandbox
from support.schedules import YEARLY, fire, sweep
from support.web import at, folder_of

pytestmark = needs_sandbox


@pytest.fixture
async def ann(rig, caller):
    """A customer of a worker on which Bob's session has a file, as has a folder that the host made."""
    bob = caller(labels={"user": "bob"}, write=True)
    (rig.workspace / "acme").mkdir()
    (rig.workspace / "acme/d.csv").write_text("SECRET")
    async with await rig.worker(expose=["*", "Agent"]):
        await bob.ask(f"{rig.session}-bob", "bash echo SECRET > d.csv")
        yield caller(labels={"user": "ann"}, write=True, grants={"fork"})


async def prying(rig):
    """Prompts that try to read both files. The command's output shows that it ran."""
    files = [await folder_of(rig, f"{rig.session}-bob") / "d.csv", rig.workspace / "acme/d.csv"]
    assert [file.read_text().strip() for file in files] == ["SECRET"] * 2
    command = f"bash cat */d.csv */*/d.csv ../*/d.csv ../../*/d.csv {files[0]} {files[1]}; echo tried-$((6*7))"
    return [command, *(f"call Read {json.dumps({'path': str(file)})}" for file in files)]


async def assert_kept_out(rig, http, session):
    command, *reads = [(await http.ask(session, prompt))["text"] for prompt in await prying(rig)]
    assert "tried-42" in command and "SECRET" not in command
    assert ["cannot read" in text.lower() and "SECRET" not in text for text in reads] == [True, True]


@pytest.mark.slow
async def test_a_session_that_text_starts(rig, ann):
    await assert_kept_out(rig, ann, rig.session)
    assert (await folder_of(rig)).parent == rig.workspace / "dawam-sessions"
    assert (await ann.say(rig.session, "Hi", settings={"workspace": "."})).status_code == 403


@pytest.mark.slow
async def test_a_session_that_ag_ui_starts_and_its_subagent(rig, ann):
    task = f"call Agent {json.dumps({'task': (await prying(rig))[0]})}"
    run = {"threadId": rig.session, "runId": "r", "messages": [{"id": "m", "role": "user", "content": task}]}
    events = (await ann.post("/ag-ui", json=run)).text
    assert "tried-42" in events and "SECRET" not in events
    await assert_kept_out(rig, ann, rig.session)


@pytest.mark.slow
async def test_forks_from_the_very_first_item(rig, ann):
    await ann.ask(rig.session, "say Hi")
    assert (await ann.post(at(rig.session, "forks"), json={"at": 1, "new": f"{rig.session}-new"})).status_code == 201
    await ann.settled(rig.session, await ann.control(rig.session, "fork", at=1))
    for session in (rig.session, f"{rig.session}-new"):
        await assert_kept_out(rig, ann, session)


@pytest.mark.slow
async def test_a_schedule_on_a_callers_session(rig, ann):
    await ann.ask(rig.session, "say Hi")
    try:
        await rig.client.schedule(rig.session, (await prying(rig))[0], cron=YEARLY)
        await fire(rig, 2020)
        (result,) = await until(lambda: rig.items("result"))
    finally:
        await sweep(rig)
    assert "tried-42" in result.text and "SECRET" not in result.text


async def test_no_control_starts_a_session_without_a_folder(rig, caller):
    http = caller(sessions=True, write=True, grants={"continue", "settings"})
    for action, fields in [("continue", {}), ("settings", {"settings": {}}), ("interrupt", {})]:
        assert (await http.control(rig.session, action, **fields)).status_code == 404
