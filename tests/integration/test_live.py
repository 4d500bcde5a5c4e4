"""The live channel under whole sessions: what it costs Temporal, what it leaves behind, and its outages."""

import asyncio
import base64
import signal
import sys
from contextlib import asynccontextmanager

import pytest

import dawam
from dawam.session.context.messages import Reply
from dawam.store.blobs.disk import read_if_present
from dawam.store.live import keys
from dawam.store.live.channel import Write
from dawam.store.log.history import History
from support.hosts import run_calls, run_id, start_worker
from support.provider import Say, bash
from support.rig import until
from support.sandbox import HAS_SANDBOX
from support.valkey import Valkey

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_heartbeat_is_due(rig):
    rig.setenv(DAWAM_WORKER_TIMEOUT="1h")


@pytest.fixture
async def valkey(rig):
    with Valkey(rig.folder) as server:
        rig.setenv(DAWAM_LIVE=server.url)
        rig.client = await rig.connect()
        yield server


@pytest.fixture(params=["folder", "valkey"])
def contents(request, rig):
    """A function that gives all that the channel holds."""
    if request.param == "folder":
        yield lambda: b"".join(read_if_present(path) or b"" for path in rig.home.glob("live/*"))
    else:
        with Valkey(rig.folder) as server:
            rig.setenv(DAWAM_LIVE=server.url)
            yield lambda: b"".join(server.contents().values())


class Dictation:
    """A model that writes what the test tells it to, and ends at None."""

    def __init__(self):
        self.words, self.requests, self.closed = asyncio.Queue(), 0, asyncio.Event()
        self.say = self.words.put_nowait

    async def complete(self, request, on_text):
        self.requests, text = self.requests + 1, ""
        try:
            while word := await self.words.get():
                on_text(word)
                text += word
        finally:
            self.closed.set()
        return Reply(text=text)


@asynccontextmanager
async def dictating(rig):
    model = Dictation()
    async with await rig.worker(adapters={"told": model}, defaults=dawam.Settings(model="told:it")):
        model.sent = await rig.client.send(rig.session, "Hi")
        await until(lambda: model.requests)
        yield model
        model.say(None)


@asynccontextmanager
async def watching(rig):
    updates, client = [dawam.Live()], await rig.connect()

    async def follow():
        async for update in client.follow(rig.session, live=True):
            if update.kind == "live":
                updates.append(update)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(follow())
        yield updates
        task.cancel()


async def test_late_watcher_gets_all_the_text_encrypted_without_asking_temporal_and_nothing_stays(
    rig, contents, monkeypatch
):
    rig.setenv(DAWAM_ENCRYPTION_KEYS=f"k1:{base64.b64encode(bytes(32)).decode()}")
    rig.client, start, described = await rig.connect(), "plain wörds " * 50_000, []
    async with dictating(rig) as model:
        model.say(start)
        async with watching(rig) as updates:
            await until(lambda: updates[-1].text == start)
            describe = History.describe
            monkeypatch.setattr(History, "describe", lambda *given: described.append(given) or describe(*given))
            # Longer than a watcher that heard nothing would wait before it asked.
            for _ in range(45):
                model.say("more ")
                await asyncio.sleep(0.1)
            await until(lambda: updates[-1].text == start + "more " * 45)
            assert not described
            assert len(contents()) > len(start) and b"plain" not in contents()
            assert len(contents()) < 2 * len(start)
            model.say(None)
            await until(lambda: updates[-1] == dawam.Live())
        await until(lambda: contents() in (b"", keys.MARK))


async def test_output_reaches_a_watcher_and_status_and_nothing_stays(rig, contents):
    rig.provider.script = [Say(calls=[bash("seq 9; sleep 600")]), Say("Stopped")]
    async with await rig.worker():
        await rig.client.send(rig.session, "Go")
        client = await rig.connect()

        async def output():
            return [call.output for call in (await client.status(rig.session, output=True)).running_calls]

        await until(lambda: rig.provider.requests)
        async with watching(rig) as updates:
            await until(lambda: updates[-1].output)
            assert list(updates[-1].output.values()) == await output() == ["5\n6\n7\n8\n9"]
            await client.stop(rig.session)
        await until(lambda: contents() in (b"", keys.MARK))


@pytest.mark.parametrize("outage", ["restart", "hang"])
async def test_text_is_whole_again_after_an_outage_and_sessions_go_on_during_one(rig, valkey, outage, caplog):
    fail = valkey.stop if outage == "restart" else lambda: valkey.process.send_signal(signal.SIGSTOP)
    mend = valkey.start if outage == "restart" else lambda: valkey.process.send_signal(signal.SIGCONT)
    async with dictating(rig) as model, watching(rig) as updates:
        model.say("one ")
        await until(lambda: updates[-1].text)
        fail()
        model.say("two ")
        assert "cannot be used" in await until(lambda: updates[-1].notice)
        mend()
        model.say("three")
        await until(lambda: updates[-1] == dawam.Live(turn=1, attempt=1, text="one two three"))
        async with watching(rig) as late:
            await until(lambda: late[-1].text == "one two three")
        fail()
        await rig.client.interrupt(rig.session)
        await until(model.closed.is_set)
    assert [item.text for item in await rig.items("aborted")] == ["one two three"]
    assert "without live text" in caplog.text and "made-up" not in caplog.text + str(updates)


async def test_cancel_that_temporal_does_not_confirm_loses_nothing(rig):
    async def has_asked():
        described = await rig.temporal.get_workflow_handle(rig.session).describe()
        return described.raw_description.pending_activities[0].HasField("last_heartbeat_time")

    async with dictating(rig) as model:
        model.say("All of it")
        rig.client._connection.live.write_once(Write(keys.cancel(await run_id(rig), 1), 0, keys.MARK, 60))
        await until(has_asked)
        model.say(None)
        assert (await rig.client.wait(rig.session, model.sent)).text == "All of it"
    assert model.requests == 1


async def test_interrupt_in_another_process_closes_the_request_and_keeps_its_text(rig, contents):
    rig.setenv(DAWAM_SHUTDOWN_TIMEOUT="1h")
    rig.provider.script = [Say("Half a sen", stall=True)]
    # A worker that is stopping finishes its request, but leaves the workflow to the next.
    leaving = await start_worker(rig)
    await rig.client.send(rig.session, "Hi")
    await until(lambda: b"Half a sen" in contents())
    leaving.signal(signal.SIGTERM)
    await until(lambda: "handing over" in leaving.err)
    async with await rig.worker():
        await rig.client.interrupt(rig.session)
        await until(rig.provider.requests[0].closed.is_set)
    assert [item.text for item in await rig.items("aborted")] == ["Half a sen"]
    assert (await leaving.ended()).code == 0


async def test_watcher_and_doctor_say_that_a_fleet_lacks_a_channel(rig):
    async with dictating(rig) as model:
        model.say("Unheard")
        rig.setenv(DAWAM_HOME=rig.folder / "other-home", DAWAM_STORE=rig.home / "store")
        async with watching(rig) as updates:
            doctor = await rig.dawam("doctor", "--task-queue", rig.queue)
            assert "set DAWAM_LIVE" in await until(lambda: updates[-1].notice)
    assert "cannot be watched here. Set DAWAM_LIVE" in doctor.out
    assert not any(update.text for update in updates)


async def test_doctor_checks_valkey_and_hides_its_password(rig, valkey):
    healthy = await rig.dawam("doctor")
    valkey.stop()
    broken = await rig.dawam("doctor")
    assert "ok    live      redis://127.0.0.1" in healthy.out and "FAIL  live" in broken.out
    assert "made-up" not in healthy.out + broken.out + broken.err


async def test_program_that_ends_while_it_watches_leaves_nothing_to_warn(rig, valkey):
    program = f"""
import atexit, gc, socket
@atexit.register  # This runs last, before the collector may or may not close a socket in time.
def count_open_sockets():
    print(sum(type(one) is socket.socket and one.fileno() >= 0 for one in gc.get_objects()))
import asyncio, dawam
async def main():
    async for update in (await dawam.Client.connect()).follow({rig.session!r}, live=True):
        if update.kind == "live" and update.text:
            return update.text
print(asyncio.run(main()))
"""
    async with dictating(rig) as model:
        model.say("Heard")
        watcher = await rig.start(sys.executable, "-P", "-W", "always::ResourceWarning", "-c", program).ended()
    assert (watcher.out, watcher.err) == ("Heard\n0\n", "")


@pytest.mark.skipif(not HAS_SANDBOX, reason="needs the sandbox")
async def test_sandboxed_command_cannot_read_the_channel(rig):
    rig.client._connection.live.write_once(Write("frames", 0, b"private text", 60))
    async with await rig.worker():
        (result,) = await run_calls(rig, bash(f"cat {rig.home}/live/frames"))
    assert (rig.home / "live/frames").read_text() == "private text"
    assert "No such file" in result.text
