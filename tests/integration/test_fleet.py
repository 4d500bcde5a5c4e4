"""Workers in several roles and on several hosts, which come and go."""

import asyncio
import os
import signal
import socket
import tempfile
import threading
from pathlib import Path

import pytest
from PIL import Image

from dawam import Settings, tool
from dawam.embedded import server
from support.hosts import calling, gated, results, run_calls, start_worker
from support.provider import Call, Say, bash
from support.rig import until
from support.sandbox import needs_sandbox


async def host(rig, name, **options):
    """A worker with local state of its own. Only the blob store is shared."""
    rig.setenv(DAWAM_HOME=rig.folder / name, DAWAM_STORE=rig.home / "store")
    return await rig.worker(**options)


async def has(rig, kind, count):
    return len(await rig.items(kind)) == count


async def waiting_for(rig):
    return (await rig.client.status(rig.session)).waiting_for


@pytest.mark.slow
async def test_operations_worker_without_keys_is_awaited_and_then_does_the_work(rig):
    (remote := rig.folder / "remote").mkdir()
    Image.effect_noise((1200, 1000), 90).save(remote / "a.png")
    (skill := remote / ".claude" / "skills" / "deploy").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Ship it\n---\nRun make.")
    (remote / "large.py").write_text("import dawam\nlarge = dawam.tool(lambda: 'x' * 3_000_000, name='large')")
    rig.provider.script = calling(
        *(Call("ViewImage", {"path": "a.png"}), Call("SkillUse", {"name": "deploy"}), Call("large")),
        bash("pwd; seq 500000"),
    )
    queue = f"{rig.queue}-operations"
    environment = dict.fromkeys(rig.provider.env) | {
        "DAWAM_HOME": rig.folder / "remote-home",
        "DAWAM_STORE": rig.home / "store",
        "DAWAM_MODEL": None,
    }
    local_twin = tool(lambda: "ran on the session's worker", name="large")
    options = {"tools": [local_twin], "expose": ["*"], "defaults": Settings(operations_queue=queue)}
    async with await rig.worker(role="sessions", **options):
        sent = await rig.client.send(rig.session, "Go")
        assert await until(lambda: waiting_for(rig)) == f"an operations worker on the queue {queue}"
        await start_worker(rig, "--role=operations", "--tools=large:large", queue=queue, cwd=remote, env=environment)
        assert (await rig.client.wait(rig.session, sent)).text == "Done"
    _, used, large, command = await results(rig)
    seen = rig.provider.requests[-1]
    assert sum(message.images for message in seen.messages) == 1
    assert "deploy: Ship it" in seen.system and "Run make." in used.text
    assert large.text == "x" * 3_000_000
    assert command.text.startswith(f"{remote}\n") and command.text.endswith("500000\n[exit code 0]")


@pytest.mark.slow
async def test_command_of_a_host_that_stays_away_is_lost_and_later_ones_go_to_another(rig):
    rig.setenv(DAWAM_HOST_TIMEOUT=1)
    queue = f"{rig.queue}-operations"
    rig.provider.script = calling(gated("a"))
    async with await host(rig, "sessions", role="sessions", defaults=Settings(operations_queue=queue)):
        async with await host(rig, "first", role="operations", task_queue=queue):
            sent = await rig.client.send(rig.session, "Go")
            await until((rig.workspace / "a.ran").exists)
        async with await host(rig, "second", role="operations", task_queue=queue):
            await rig.client.wait(rig.session, sent)
            (later,) = await run_calls(rig, bash("echo later"))
    assert "Outcome unknown" in (await results(rig))[0].text
    assert (rig.workspace / "a.ran").read_text() == "x\n"
    assert later.text == "later\n[exit code 0]"


@pytest.mark.slow
async def test_two_hosts_on_one_queue_keep_a_session_with_its_files(rig):
    for name in "ab":
        (rig.folder / name).mkdir()
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    first, second = [await host(rig, f"{name}-home", workspace=rig.folder / name) for name in "ab"]
    async with first, second:
        for turns in (7, 8, 9):
            outcomes = await run_calls(rig, *[bash("echo x >> f")] * 3, settings=Settings(max_turns=turns))
            assert not any(result.is_error for result in outcomes)
    assert [file.read_text() for file in rig.folder.glob("[ab]/f")] == ["x\n" * 9]


@pytest.mark.slow
async def test_sigterm_lets_the_request_end_and_leaves_the_command_to_the_next_worker(rig):
    release = threading.Event()

    def script(seen):
        if seen.turn == 1:
            release.wait(60)
        return Say("Done") if seen.turn else Say(calls=[gated("a"), Call("Missing")])

    rig.provider.script = script
    worker = await start_worker(rig)
    sent = await rig.client.send(rig.session, "Go")
    await until(lambda: rig.provider.requests[1:])
    worker.signal(signal.SIGTERM)
    await until(lambda: "handing over" in worker.err)
    release.set()
    assert (await worker.ended(15)).code == 0
    assert "Traceback" not in worker.err
    (rig.workspace / "a.go").touch()
    async with await rig.worker():
        await rig.client.wait(rig.session, sent)
    assert (await results(rig))[0].text == "a-done\n[exit code 0]"
    assert (rig.workspace / "a.ran").read_text() == "x\n"
    assert [seen.turn for seen in rig.provider.requests] == [0, 1, 2]


@pytest.mark.slow
async def test_work_that_outlasts_the_shutdown_timeout_is_taken_up_by_the_next_worker(rig):
    rig.setenv(DAWAM_SHUTDOWN_TIMEOUT=0.1)
    starts = []

    @tool
    async def hang():
        starts.append(1)
        await asyncio.Event().wait()

    rig.provider.script = [Say(calls=[Call("hang"), Call("Missing")]), Say(stall=True), Say("Waiting"), Say("Done")]
    async with await rig.worker(tools=[hang]):
        sent = await rig.client.send(rig.session, "Go")
        await until(lambda: starts and rig.provider.requests[1:])
    async with await rig.worker(tools=[hang]):
        assert (await rig.client.wait(rig.session, sent)).text == "Done"
    assert len(starts) == 1 and "Outcome unknown" in (await results(rig))[0].text


@pytest.mark.slow
async def test_worker_and_waiting_client_ride_out_a_server_restart(rig):
    async with rig.own_server() as folder:
        rig.provider.script = calling(gated("a"))
        async with await rig.worker():
            asking = asyncio.create_task(rig.client.ask(rig.session, "Go"))
            await until((rig.workspace / "a.ran").exists)
            os.kill(server.running(folder).pid, signal.SIGKILL)
            await until(lambda: not server.running(folder))
            (rig.workspace / "a.go").touch()
            await asyncio.to_thread(server.start, folder, ports=None)
            assert (await asking).text == "Done"
        assert [result.text for result in await results(rig)] == ["a-done\n[exit code 0]"]
        assert (rig.workspace / "a.ran").read_text() == "x\n"


@pytest.mark.slow
@needs_sandbox
async def test_sandbox_bounds_a_session_and_its_command_outlives_the_worker(rig):
    # Not under /tmp: the sandbox's private /tmp would hide everything, whatever its other rules.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, socket.create_server(("127.0.0.1", 0)) as listener:
        outside, home = Path(name), Path(name, "home")
        rig.setenv(DAWAM_HOME=home)
        rig.client = await rig.connect()
        Image.new("RGB", (9, 9)).save(home / "a.png")
        (rig.workspace / "link.png").symlink_to(home / "a.png")
        attempts = [
            bash(f"touch {outside}/written"),
            bash(f"cat {home}/operations/host-id"),
            bash(f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"),
            Call("ViewImage", {"path": "link.png"}),
        ]
        async with await rig.worker(sandbox=False):
            assert not any(result.is_error for result in await run_calls(rig, *attempts))
        rig.provider.script = calling(gated("a"), *attempts)
        async with await rig.worker():
            sent = await rig.client.send(rig.session, "Go")
            await until((rig.workspace / "a.ran").exists)
        (rig.workspace / "a.go").touch()
        async with await rig.worker():
            await rig.client.wait(rig.session, sent)
        survivor, *stopped = (await results(rig))[len(attempts) :]
    assert survivor.text == "a-done\n[exit code 0]"
    assert [result.is_error for result in stopped] == [True] * len(attempts)


async def test_operations_worker_with_another_store_is_refused_before_anything_runs(rig):
    queue = f"{rig.queue}-operations"
    rig.provider.script = calling(bash("touch ran"))
    async with await rig.worker(role="sessions", defaults=Settings(operations_queue=queue)):
        rig.setenv(DAWAM_HOME=rig.folder / "remote-home")
        async with await rig.worker(role="operations", task_queue=queue):
            answer = await rig.client.ask(rig.session, "Go")
    assert answer.state == "failed" and "DAWAM_STORE" in answer.text
    assert rig.provider.requests == []


async def test_session_that_waits_for_an_operations_worker_can_be_stopped(rig):
    async with await rig.worker(role="sessions", defaults=Settings(operations_queue=f"{rig.queue}-operations")):
        sent = await rig.client.send(rig.session, "Go")
        await until(lambda: rig.items("input"))
        await rig.client.stop(rig.session)
    assert (await rig.client.wait(rig.session, sent)).state == "stopped"


@pytest.mark.slow
async def test_command_interrupted_while_its_host_is_away_does_not_start_when_it_returns(rig):
    queue = f"{rig.queue}-operations"
    async with await rig.worker(role="sessions", defaults=Settings(operations_queue=queue)):
        async with await rig.worker(role="operations", task_queue=queue):
            await run_calls(rig, bash("true"))
        rig.provider.script = calling(bash("touch interrupted"))
        await rig.client.send(rig.session, "Go")
        await until(lambda: has(rig, "call", 2))
        await rig.client.interrupt(rig.session)
        await until(lambda: has(rig, "result", 2))
        async with await rig.worker(role="operations", task_queue=queue):
            await run_calls(rig, bash("touch later"))
    assert [path.name for path in rig.workspace.iterdir()] == ["later"]


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.slow
async def test_change_to_a_mistyped_operations_queue_is_mended_by_the_next(rig, stopped):
    async with await rig.worker():
        await run_calls(rig, bash("true"))
        change = asyncio.create_task(rig.client.configure(rig.session, Settings(operations_queue="typo", max_turns=7)))
        await until(lambda: waiting_for(rig))
        if stopped:
            await rig.client.stop(rig.session)
        (result,) = await run_calls(rig, bash("echo mended"), settings=Settings(operations_queue=None))
        await change
    assert result.text == "mended\n[exit code 0]"
    assert [item.configuration for item in await rig.items("settings") if item.configuration][-1].max_turns == 7


@pytest.mark.slow
async def test_file_tools_and_rules_on_paths_go_by_the_remote_workspace(rig):
    queue, remote = f"{rig.queue}-operations", rig.folder / "remote"
    (remote / "secret").mkdir(parents=True)
    (remote / "link").symlink_to("secret")
    writes = [Call("Write", {"path": path, "content": "one"}) for path in ("a", f"{remote}/secret/b", "link/c")]
    edit = Call("Edit", {"path": "a", "old": "one", "new": "two"})
    async with (
        await host(rig, "sessions", role="sessions", defaults=Settings(operations_queue=queue)),
        await host(rig, "far", role="operations", task_queue=queue, workspace=remote),
    ):
        settings = Settings(approvals={"Write(secret)": "deny"})
        told = await run_calls(rig, *writes, edit, Call("Read", {"path": "a"}), settings=settings)
    texts = {result.call_id: result.text for result in told}
    assert "denies" in texts["call00002"] and "symbolic link" in texts["call00003"]
    assert (texts["call00005"], (remote / "a").read_text()) == ("     1\ttwo", "two")
    assert [*(remote / "secret").iterdir(), *rig.workspace.iterdir()] == []
