"""The scene whose sessions are still open when it ends, as if the machine had lost power."""

from pathlib import Path

from dawam import Settings
from support.durable import held
from support.rig import until

from .stage import gated


async def left_open(stage):
    """Each session awaits the answer to its input `task`, except the one that is idle."""
    stage.use_fixed_workspace()
    worker = stage.worker_process()

    async def begin(session):
        stage.session = f"open-{session}"
        await stage.ask("First")

    await begin("idle")
    await begin("unread")

    await begin("approval")
    asks = Settings(approvals={"Bash": "ask"})
    await stage.send("$ echo x >> ~/approved.ran; echo approved-done", input_id="task", settings=asks)
    await held(stage)

    await begin("command")
    await stage.send(f"$ {gated('ended')}\n$ {gated('killed')}", input_id="task")
    await until(lambda: len(list(Path.home().glob("*.ran"))) == 2)

    await begin("request")
    await stage.stall("In a request", input_id="task")

    await begin("queued")
    await stage.stall("Ahead in the queue", input_id="ahead")
    await stage.send("Queued", input_id="task", delivery="queue")
    await until(lambda: _has_input(stage, "task"))

    worker.kill()
    await stage.client.send("open-unread", "Unread", input_id="task")
    # One command ends while no worker runs. The other is still running, so its claim is kept without an outcome.
    stage.end_command("ended")
    await until(lambda: any(path.read_text() for path in stage.home.glob("operations/*/*.report")))
    stage.keep_server()


async def _has_input(stage, input_id):
    return any(item.id == input_id for item in await stage.items("input"))


SCENES = [left_open]
