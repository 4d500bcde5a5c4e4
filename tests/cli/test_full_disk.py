"""The disk of DAWAM_HOME fills and is freed, or the embedded server fails, and commands are left to themselves."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

import dawam
from dawam import embedded
from dawam.embedded import watchdog
from support.disk import NoMountError, small_disk
from support.obedient import WAIT, obedient
from support.provider import Call, Say
from support.rig import until

pytestmark = pytest.mark.slow

FULL = "is full"
ONCE = f"echo ran >> count; {WAIT}"


@pytest.fixture
async def folder(rig):
    """That of the home's own server, which commands use. It starts on ports that are free."""
    rig.setenv(TEMPORAL_ADDRESS=None)
    yield rig.home / "server"
    await asyncio.to_thread(embedded.stop, rig.home / "server")


@pytest.fixture
def disk(rig):
    rig.home = rig.folder / "disk/home"
    rig.setenv(DAWAM_HOME=rig.home)
    try:
        with small_disk(rig.home.parent) as disk:
            yield disk
    except NoMountError as error:
        pytest.skip(str(error))


def start(folder):
    return asyncio.to_thread(embedded.start, folder, ports=None)


async def ends_well(rig, process):
    await process.ended(90)
    assert process.code == 0, process.err
    told_once(rig, process.err)


def told_once(rig, text):
    assert "Traceback" not in text, text
    [line] = [line for line in text.splitlines() if FULL in line]
    assert str(rig.home) in line


async def test_first_run_waits_for_room_and_doctor_does_not(rig, disk, folder):
    await start(folder)
    embedded.stop(folder)
    for file in folder.glob("temporal.db*"):  # As before the first start, but for the choice of ports.
        file.unlink()
    disk.fill()
    disk.fill_inodes()
    run = rig.spawn("run", "say Hello")
    await until(lambda: FULL in run.err)
    doctor = await rig.dawam("doctor")
    assert (doctor.code, f"{rig.home} is full" in doctor.out) == (1, True)
    disk.free()
    await ends_well(rig, run)
    assert run.out == "Hello\n"


@pytest.mark.parametrize("rollover_events", [None, 30])
async def test_command_that_ends_on_a_full_disk_ran_once_and_keeps_its_output(rig, disk, folder, rollover_events):
    server = await start(folder)
    run = rig.spawn("run", f"bash {ONCE}; touch ended", env={"DAWAM_ROLLOVER_EVENTS": rollover_events})
    await until((rig.workspace / "started").exists)
    disk.fill()
    os.kill(server.pid, signal.SIGKILL)  # It dies of the disk too, but only when its log must grow.
    (rig.workspace / "go").touch()
    await until(lambda: FULL in run.err and (rig.workspace / "ended").exists())
    disk.free()
    await ends_well(rig, run)
    assert "built-42\n[exit code 0]" in run.out
    assert (rig.workspace / "count").read_text() == "ran\n"


async def test_disk_fills_during_a_request_and_holds_the_output_too(rig, disk, folder):
    def fill_once(seen):
        if len(rig.provider.requests) == 1:
            disk.fill()
        return Say("Done")

    await start(folder)
    rig.provider.script = fill_once
    answer = disk.folder / "answer"
    run = rig.start("sh", "-c", f'exec "$0" -P -m dawam run Hello > "{answer}"', sys.executable)
    await until(lambda: FULL in run.err)
    disk.free()
    await ends_well(rig, run)
    assert answer.read_text() == "Done\n"


async def test_tool_that_ends_on_a_full_disk_is_not_lost_to_the_next_worker(rig, disk, caplog):
    @dawam.tool
    def pay() -> str:
        disk.fill()
        return "paid"

    rig.provider.script = lambda seen: Say(seen.text) if "paid" in seen.text else Say(calls=[Call("pay", {})])
    async with await rig.worker(tools=[pay]):
        asking = asyncio.create_task((await rig.connect()).ask(rig.session, "Pay"))
        await until(lambda: FULL in caplog.text)
        disk.free()
        assert "paid" in (await asking).text
        outcomes = [*rig.home.glob("store/outcomes/*/*"), *rig.home.glob("operations/*/*.outcome")]
        assert outcomes and all("paid" in outcome.read_text() for outcome in outcomes)


async def test_session_of_another_server_closes_once_the_store_has_room(rig, disk):
    def fill(_):
        disk.fill()
        return Say("Done")

    rig.provider.script = fill
    run = rig.spawn("run", "Hello", "--session", rig.session)
    await until(lambda: FULL in run.err)
    disk.free()
    await ends_well(rig, run)
    rig.client = await rig.connect()
    assert (await rig.items())[-1].kind == "closed"


async def test_worker_starts_a_command_once_its_claim_can_be_written_and_keeps_its_log(rig, disk):
    def fill_once(seen):
        if len(rig.provider.requests) == 1:
            disk.fill()
        return obedient(seen)

    rig.provider.script = fill_once
    (rig.workspace / "go").touch()
    log = disk.folder / "log"
    worker = rig.start("sh", "-c", f'exec "$0" -P -m dawam worker --task-queue {rig.queue} 2> "{log}"', sys.executable)
    await until(lambda: log.exists() and "serving" in log.read_text())
    rig.client = await rig.connect()
    asking = asyncio.create_task(rig.client.ask(rig.session, f"bash {ONCE}"))
    await until(lambda: FULL in log.read_text())
    assert not (rig.workspace / "count").exists()
    disk.free()
    assert "built-42" in (await asking).text
    worker.signal(signal.SIGTERM)
    assert (await worker.ended()).code == 0
    told_once(rig, log.read_text())
    assert (rig.workspace / "count").read_text() == "ran\n"


async def test_inputs_that_take_the_servers_last_room_are_all_answered(rig, disk, folder, caplog):
    await start(folder)
    rig.provider.script = lambda _: Say("Yes")
    async with await rig.worker():
        client = await rig.connect()
        disk.fill(leaving=1_100_000)
        asking = asyncio.gather(*(client.ask(f"{rig.session}-{n}", "x" * 200_000) for n in range(6)))
        await until(lambda: FULL in caplog.text)
        disk.free()
        assert [answer.text for answer in await asking] == ["Yes"] * 6


async def test_what_is_typed_into_a_chat_on_a_full_disk_is_answered_later(rig, disk, folder, terminal):
    server = await start(folder)
    screen = terminal(columns=300)
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("Ctrl-D leaves")
    disk.fill()
    with suppress(ProcessLookupError):
        os.kill(server.pid, signal.SIGKILL)
    await screen.shows(FULL)
    screen.enter(f"bash {ONCE}")
    (rig.workspace / "go").touch()
    await screen.shows("echo ran")
    disk.free()
    told_once(rig, await screen.shows("Heard: built-42"))
    assert (rig.workspace / "count").read_text() == "ran\n"


async def test_background_worker_restarts_a_server_that_was_killed(rig, folder):
    server = await start(folder)
    await rig.dawam("run", "--detach", f"bash {ONCE}")
    await until((rig.workspace / "started").exists)
    os.kill(server.pid, signal.SIGKILL)
    (rig.workspace / "go").touch()
    await until(lambda: any("built-42" in seen.text for seen in rig.provider.requests), 90)
    assert (await until(lambda: embedded.running(folder))).address == server.address
    assert (rig.workspace / "count").read_text() == "ran\n"


async def test_hung_server_is_replaced_and_a_stopped_one_is_not(rig, folder, monkeypatch):
    monkeypatch.setattr(watchdog, "_PROBE_SECONDS", 1)
    server = await start(folder)
    client = await rig.connect()
    os.killpg(os.getpgid(server.pid), signal.SIGSTOP)
    await client.send(rig.session, "say Hello")
    assert (await until(lambda: embedded.running(folder))).address == server.address
    assert not psutil.pid_exists(server.pid) or psutil.Process(server.pid).status() == psutil.STATUS_ZOMBIE

    await asyncio.to_thread(embedded.stop, folder)
    with pytest.raises(dawam.DawamError, match=server.address):
        await client.send(rig.session, "say Again")
    assert embedded.running(folder) is None
