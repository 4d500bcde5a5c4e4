"""Scenes that end as `left_open` does, with sessions that wait for a person, a child, a timer or a schedule."""

from dawam import Settings
from support.durable import said
from support.rig import until

from .background import in_background
from .schedules import CRON, fire
from .script import agent, call
from .updates import start_update

TOOLS = ["Bash", "Edit", "Agent", "AskUser", "Sleep"]
QUESTION = call("AskUser", question="Which one?")
ASKS = Settings(approvals={"Bash": "ask", "Edit": "ask"})


def _start_worker(stage, *flags):
    stage.use_fixed_workspace()
    return stage.spawn("worker", "--task-queue", stage.queue, "--expose", ",".join(TOOLS), *flags)


async def _begin(stage, session):
    stage.session = session
    await stage.ask("First")


async def _leave_waiting(stage, session, text, waits_for, **options):
    await _begin(stage, session)
    await stage.send(text, input_id="task", **options)
    await stage.call_waiting_for(waits_for)


async def left_waiting(stage):
    """The worker had no sandbox."""
    worker = _start_worker(stage)
    (stage.workspace / "notes").write_text("one\n")

    await _leave_waiting(stage, "parent", agent("$ echo x >> child.ran; echo child-done"), "approval", settings=ASKS)
    await _leave_waiting(stage, "edit", call("Edit", path="notes", old="one", new="two"), "approval", settings=ASKS)

    await _leave_waiting(stage, "overrides", "$ echo x >> held.ran; echo held-done", "approval", overrides=ASKS)
    await stage.ask("Passes the held call", overrides=Settings(context={"user": "two"}))

    await _begin(stage, "question")
    await start_update(stage, said("task", QUESTION))
    await stage.call_waiting_for("question")

    await _begin(stage, "background")
    for name in ("ended", "killed"):
        await stage.ask(in_background(name))

    await _begin(stage, "schedule")
    await stage.client.schedule("schedule", "Report", cron=CRON, settings=Settings(model="chat:other"))

    await _leave_waiting(stage, "timer", call("Sleep", seconds=20), "timer")

    worker.kill()
    await fire(stage.temporal, "schedule", 2020)

    def reports():
        return sum(bool(path.read_text()) for path in stage.home.glob("operations/*/*.report"))

    before = reports()
    (stage.workspace / "ended.go").touch()
    await until(lambda: reports() > before)
    stage.keep_server()


async def left_sandboxed(stage):
    """The worker had `--sandbox`, so its session has stored `sandbox: true`."""
    worker = _start_worker(stage, "--sandbox")
    command = "$ echo x >> held.ran; cat $(cat path-to-read); echo held-done"
    await _leave_waiting(stage, "sandboxed", command, "approval", settings=ASKS)
    worker.kill()
    stage.keep_server()


SCENES = [left_waiting, left_sandboxed]
