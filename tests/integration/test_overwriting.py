"""A Write erases nothing that the model has not seen, on a real server."""

import subprocess

import pytest

from support.durable import replay, roll_over
from support.hosts import held, results, run_calls, run_id
from support.provider import Call, Say
from support.rig import until

READ = Call("Read", {"path": "a"})
WRITE = Call("Write", {"path": "a", "content": "model\n"})


@pytest.fixture
def file(rig):
    (file := rig.workspace / "a").write_text("first\n")
    return file


async def call(rig, one):
    return (await run_calls(rig, one))[0]


@pytest.mark.slow
async def test_write_over_the_users_change_is_refused_until_it_is_read_and_the_log_has_what_it_replaced(rig, file):
    async with await rig.worker():
        await call(rig, READ)
        file.write_text("first\nuser\n")
        for _ in range(2):
            assert "has changed" in (await call(rig, WRITE)).text
        assert (await run_calls(rig, READ, WRITE))[1].is_error
        assert file.read_text() == "first\nuser\n"
        use = (await call(rig, WRITE)).file
    assert (file.read_text(), use.path, use.replaced) == ("model\n", str(file), "first\nuser\n")
    assert use.digest == subprocess.check_output(["git", "hash-object", file], text=True).strip()  # noqa: ASYNC221


@pytest.mark.slow
async def test_what_was_read_outlasts_the_worker_and_the_run(rig, file):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=100)
    async with await rig.worker():
        await run_calls(rig, Call("Read", {"path": "b"}))
        first_run = await run_id(rig)
        (rig.workspace / "b").write_text("made meanwhile\n")
        await run_calls(rig, READ, Call("Read", {"path": "b"}))
        await roll_over(rig)
    file.write_text("user\n")
    async with await rig.worker():
        refused, done = await run_calls(rig, WRITE, Call("Write", {"path": "b", "content": "model\n"}))
    assert ("has changed" in refused.text, file.read_text(), done.text[:8]) == (True, "user\n", "Replaced")
    await replay(rig, first_run)


@pytest.mark.slow
async def test_fork_knows_only_what_was_read_before_its_point(rig, file):
    async with await rig.worker():
        await call(rig, READ)
        point = (await rig.items())[-1].seq
        file.write_text("user\n")
        await call(rig, READ)
        await rig.client.fork(rig.session, point, new=(beside := f"{rig.session}-fork"))
        await rig.client.fork(rig.session, point)
        await call(rig, WRITE)
        await rig.client.ask(beside, "Go")
    for session in (rig.session, beside):
        assert "has changed" in (await rig.items("result", session))[-1].text
    assert file.read_text() == "user\n"


@pytest.mark.slow
async def test_subagents_change_is_not_known_to_its_parent(rig, file):
    def script(seen):
        replies = {
            "Go": Call("Agent", {"task": "Edit it"}),
            "Edit it": Call("Edit", {"path": "a", "old": "first", "new": "child"}),
        }
        return Say(calls=[replies[seen.new[-1].text]]) if seen.new[-1].text in replies else Say("Done")

    async with await rig.worker(expose=["Read", "Edit", "Write", "Agent"]):
        await call(rig, READ)
        rig.provider.script = script
        await rig.client.ask(rig.session, "Go")
        assert "has changed" in (await call(rig, WRITE)).text
    assert file.read_text() == "child\n"


@pytest.mark.slow
async def test_held_write_is_refused_if_the_user_saved_meanwhile_though_the_model_has_read_that_since(rig, file):
    async with await rig.worker(policy={"Write": "ask"}):
        await call(rig, READ)
        calls = {"Write it": [WRITE], "Read it": [READ]}
        rig.provider.script = lambda seen: Say("Done", calls=calls.get(seen.new[-1].text, []))
        sent = await rig.client.send(rig.session, "Write it")
        (call_id,) = await until(lambda: held(rig))
        await until(lambda: rig.items("diff"))
        assert "+model" in (await rig.client.status(rig.session)).pending_approvals[0].diff.text
        file.write_text("user\n")
        await rig.client.send(rig.session, "Read it")
        await until(lambda: "1\tuser" in rig.provider.requests[-1].text)
        await rig.client.approve(rig.session, call_id)
        await rig.client.wait(rig.session, sent)
    assert ("had not been read" in (await results(rig))[1].text, file.read_text()) == (True, "user\n")


@pytest.mark.slow
async def test_worker_without_read_shows_the_text_in_its_refusal(rig, file):
    async with await rig.worker(expose=["Write"]):
        assert not (await call(rig, WRITE)).is_error
        file.write_text("user\n")
        assert ("1\tuser" in (await call(rig, WRITE)).text, file.read_text()) == (True, "user\n")
        await call(rig, WRITE)
    assert file.read_text() == "model\n"


@pytest.mark.slow
async def test_subagent_does_not_write_over_what_the_user_saved_before_it_began(rig, file):
    async with await rig.worker(expose=["Read", "Write", "Agent"]):
        await call(rig, READ)
        file.write_text("first\nuser\n")
        rig.provider.script = [Say(calls=[Call("Agent", {"task": "Write"})]), Say(calls=[WRITE]), Say("No"), Say("No")]
        await rig.client.ask(rig.session, "Delegate")
    assert file.read_text() == "first\nuser\n"
    assert "has not been read" in (await rig.items("result", f"{rig.session}/call00002"))[0].text
