"""Who serves a session: the command itself, another command, or the workers of a queue."""

import signal
import sys
from pathlib import Path

import pytest

from support.obedient import WAIT
from support.rig import until

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
async def test_second_run_is_a_client_until_the_first_is_killed(rig):
    first = rig.spawn("run", f"bash {WAIT}", "--session", rig.session)
    await until((rig.workspace / "started").exists)
    second = rig.spawn("run", "say Meanwhile", "--session", rig.session, env={"DAWAM_CHAT_API_KEY": None})
    await until(lambda: "Meanwhile" in second.err)
    assert all(seen.headers.get("authorization") for seen in rig.provider.requests)
    first.kill()
    (rig.workspace / "go").touch()
    assert ((await second.ended()).code, "built-42" in second.out) == (0, True)
    assert not rig.provider.requests[-1].headers.get("authorization")


@pytest.mark.slow
async def test_run_waits_out_the_restart_of_a_worker_whose_policy_it_lacks(rig):
    async with await rig.worker():
        await rig.client.ask(rig.session, "say Hello")
        run = rig.spawn("run", f"bash {WAIT}", "--session", rig.session)
        await until((rig.workspace / "started").exists)
    (rig.workspace / "go").touch()
    await until(lambda: "Waiting for" in run.err or run.code is not None)
    assert run.code is None
    async with await rig.worker():
        assert (await run.ended()).code == 0


@pytest.mark.slow
async def test_run_takes_its_session_over_from_a_killed_worker_and_no_other(rig, inline):
    worker, other = rig.spawn("worker", "--task-queue", rig.queue), f"{rig.session}-other"
    await rig.client.send(rig.session, f"bash echo x >> f; {WAIT}")
    await until((rig.workspace / "started").exists)
    worker.kill()
    sent = await inline("send", other, "say Other", "--task-queue", rig.queue)
    assert f"the input waits. To resume: dawam run --session {other}, or dawam worker --task-queue" in sent.err
    (rig.workspace / "go").touch()
    run = await rig.dawam("run", "--session", rig.session, cwd=rig.folder)
    assert (run.code, "built-42" in run.out) == (0, True)
    assert (rig.workspace / "f").read_text() == "x\n"
    assert not any("Other" in seen.text for seen in rig.provider.requests)
    async with await rig.worker():
        assert (await rig.client.wait(other, sent.out.strip())).text == "Other"


@pytest.mark.slow
async def test_task_queue_moves_a_session_to_python_worker_py_and_leaves_it_open(rig):
    worker = rig.start(sys.executable, ROOT / "worker.py", "--task-queue", rig.queue, env={"WHO": "worker"})
    assert "by-run" in (await rig.dawam("run", "bash echo by-$WHO", "-s", rig.session, env={"WHO": "run"})).out
    moved = await rig.dawam("run", "bash echo by-$WHO", "-s", rig.session, "--task-queue", rig.queue)
    assert "by-worker" in moved.out
    status = await rig.client.status(rig.session)
    assert (status.state, status.task_queue) == ("idle", rig.queue)
    worker.signal(signal.SIGTERM)
    assert (await worker.ended()).code == 0


@pytest.mark.slow
async def test_with_no_worker_inputs_wait_but_fork_and_stop_work(rig, inline):
    async with await rig.worker(policy={"Bash": "ask"}):
        await rig.client.ask(rig.session, "say One")
        await rig.client.send(rig.session, "bash touch made")
        await until(lambda: rig.items("call"))
    approved = await inline("approve", rig.session, "call00001")
    assert (approved.code, "the input waits" in approved.err) == (0, True)
    detached = await inline("run", "say Later", "--session", rig.session, "--task-queue", rig.queue, "--detach")
    assert (detached.code, "the input waits" in detached.err) == (0, True)

    assert (await inline("stop", rig.session)).code == 0
    assert (await rig.client.status(rig.session)).state == "closed"
    at = (await rig.items("answer"))[0].seq
    assert (await inline("fork", rig.session, "--at", at)).code == 0
    assert [item.text for item in await rig.client.log(rig.session) if item.kind == "input"] == ["say One"]
    assert (await rig.client.status(rig.session)).state == "closed"
    assert len(rig.provider.requests) == 2
    assert not (rig.workspace / "made").exists()
