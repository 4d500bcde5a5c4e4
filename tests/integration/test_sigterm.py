"""How a program that runs workers ends on SIGTERM."""

import asyncio
import signal
import sys

import pytest

from dawam.embedded import server
from support.hosts import calling, results
from support.provider import Call
from support.rig import until

PROGRAM = """
import asyncio, pathlib, sys, temporalio.client, temporalio.worker, dawam

@dawam.tool
async def pay() -> str:
    "Pay, once the test allows it."
    print("paying", flush=True)
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.02)
    return "paid"

async def two_workers(client, queue):
    workers = [dawam.Worker(client, task_queue=name, tools=[pay]) for name in (queue + "-idle", queue)]
    await asyncio.gather(*(worker.run() for worker in workers))
    print("returned")

async def plugin(client, queue):
    theirs = await temporalio.client.Client.connect(client._connection.address)
    plugins = [dawam.Plugin(task_queue=queue, tools=[pay])]
    async with temporalio.worker.Worker(theirs, task_queue=queue + "-own", plugins=plugins):
        await asyncio.Event().wait()

async def main(form, queue):
    await globals()[form](await dawam.Client.connect(), queue)

asyncio.run(main(*sys.argv[1:]))
"""


async def stopping_in_a_payment(rig, form):
    rig.provider.script = calling(Call("pay"))
    program = rig.start(sys.executable, "-P", "-c", PROGRAM, form, rig.queue)
    sent = await rig.client.send(rig.session, "Go")
    await until(lambda: "paying" in program.out or program.code is not None, 60)
    program.signal(signal.SIGTERM)
    return program, sent


@pytest.mark.slow
@pytest.mark.parametrize(("form", "code"), [("two_workers", 0), ("plugin", -signal.SIGTERM)])
async def test_payment_in_flight_finishes_and_is_recorded(rig, form, code):
    program, sent = await stopping_in_a_payment(rig, form)
    (rig.workspace / "go").touch()
    assert (await program.ended()).code == code, program.err
    assert ("returned" in program.out) == (code == 0)
    assert "Traceback" not in program.err
    async with await rig.worker():
        await rig.client.wait(rig.session, sent)
    assert [result.text for result in await results(rig)] == ["paid"]


@pytest.mark.slow
async def test_program_ends_though_temporal_is_down(rig):
    rig.setenv(DAWAM_SHUTDOWN_TIMEOUT=1)
    async with rig.own_server() as folder:
        rig.provider.script = calling(Call("pay"))
        program = rig.start(sys.executable, "-P", "-c", PROGRAM, "two_workers", rig.queue)
        await rig.client.send(rig.session, "Go")
        await until(lambda: "paying" in program.out or program.code is not None, 60)
        await asyncio.to_thread(server.stop, folder)
        program.signal(signal.SIGTERM)
        await until(lambda: program.code is not None, 90)
    assert program.code == 0, program.err


@pytest.mark.slow
async def test_second_sigterm_kills(rig):
    rig.setenv(DAWAM_SHUTDOWN_TIMEOUT=600)
    program, _ = await stopping_in_a_payment(rig, "two_workers")
    await until(lambda: program.signal(signal.SIGTERM) or program.code is not None)
    assert program.code == -signal.SIGTERM


async def test_handler_is_set_only_while_run_runs_and_never_replaces_the_programs_own(rig):
    def own(*_): ...

    async def handler_during_run():
        worker = await rig.worker()
        running = asyncio.create_task(worker.run())
        assert not worker.is_ready
        await until(lambda: worker.is_ready)
        during = signal.getsignal(signal.SIGTERM)
        running.cancel()
        await asyncio.wait([running])
        assert not worker.is_ready
        return during

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        assert await handler_during_run() != signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert await asyncio.to_thread(asyncio.run, handler_during_run()) == signal.SIG_DFL
        signal.signal(signal.SIGTERM, own)
        assert await handler_during_run() is own
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, before)
