"""An input runs under the settings that were sent with it, and restrictions follow their session."""

import asyncio

import pydantic
import pytest
from temporalio import activity, client, worker

from dawam import Answer, Settings, ToolContext, UsageError, Worker, tool
from support.durable import echo, ended, handle, held, said, signal
from support.provider import Call, Say
from support.rig import until
from support.sandbox import needs_sandbox

DENY = Settings(approvals={"Bash": "deny"})


@pytest.fixture
def rig(rig):
    rig.provider.script = echo
    return rig


@tool
def whoami(call: ToolContext) -> str:
    """The user."""
    return str(call.context)


def asks_who(seen):
    return Say(calls=[Call("whoami")]) if seen.new[-1].role == "user" else Say(seen.new[-1].text)


async def test_sender_that_loses_the_race_to_start_a_session_keeps_its_restriction(rig):
    other = await rig.connect()
    _, restricted = await asyncio.gather(
        rig.client.send(rig.session, "Hello"), other.send(rig.session, "$ touch made", settings=DENY)
    )
    await rig.client.send(rig.session, "$ touch made")
    async with await rig.worker():
        assert "policy denies" in (await rig.client.wait(rig.session, restricted)).text
    assert not (rig.workspace / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("field", ["settings", "overrides"])
async def test_queued_messages_each_run_as_their_own_user(rig, field):
    rig.provider.script = asks_who
    users = ["customer", "staff", "customer"]
    sent = [
        await rig.client.send(rig.session, "Who am I?", delivery="queue", **{field: Settings(context=user)})
        for user in users
    ]
    async with await rig.worker(tools=[whoami]):
        assert [(await rig.client.wait(rig.session, one)).text for one in sent] == users
        assert (await rig.client.ask(rig.session, "And now?")).text == ("customer" if field == "settings" else "None")


@pytest.mark.slow
async def test_extraction_leaves_a_session_as_it_was(rig):
    class Contact(pydantic.BaseModel):
        name: str

    rig.provider.script = lambda seen: Say('{"name": "Ada"}' if "JSON Schema" in seen.system else "Prose")
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hello")
        assert await rig.client.extract("Ada wrote.", Contact, session=rig.session, settings=DENY) == Contact(
            name="Ada"
        )
        assert (await rig.client.status(rig.session)).state == "idle"
        assert await rig.client.ask(rig.session, "Again") == Answer(state="answered", text="Prose")
    before, extraction, after = rig.provider.requests
    assert (extraction.tools, after.tools, after.system) == ([], before.tools, before.system)
    assert (await rig.items("settings"))[-1].configuration.settings.approvals is None


@pytest.mark.slow
async def test_rejected_input_can_be_sent_again_under_its_id_and_no_resume_revives_it(rig):
    wrong = Settings(approvals={"bash": "deny"})
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hello")
        for field in ("settings", "settings", "overrides"):
            with pytest.raises(UsageError, match="approvals: there is no tool 'bash'"):
                await rig.client.send(rig.session, "Never", input_id="a", **{field: wrong})
        assert (await rig.client.wait(rig.session, "a")).state == "rejected"
        assert (await rig.client.ask(rig.session, "Mended", input_id="a", settings=DENY)).text == "re: Mended"
        await signal(rig, said("b", "Never") | {"settings": {"tools": ["whoami"]}})
        assert "no tool 'whoami'" in (await rig.client.wait(rig.session, "b")).text
    await handle(rig).terminate()
    async with await rig.worker(tools=[whoami]):
        await rig.client.ask(rig.session, "Resumed")
    assert rig.provider.requests[-1].user_texts == ["Hello", "Mended", "Resumed"]


class Busy(client.Interceptor, worker.Interceptor):
    """Makes a worker hold each activity for longer than it waited in the queue, before the activity begins."""

    def intercept_activity(self, next):
        return self.Late(next)

    class Late(worker.ActivityInboundInterceptor):
        async def execute_activity(self, input):
            info = activity.info()
            await asyncio.sleep((info.started_time - info.scheduled_time).total_seconds())
            return await super().execute_activity(input)


@pytest.mark.slow
@pytest.mark.parametrize("tighter", ["deny", "ask", "the worker's"])
async def test_call_that_has_not_started_keeps_to_a_rule_that_came_later(rig, tighter):
    queue = f"{rig.queue}-operations"
    sessions = {"role": "sessions", "defaults": Settings(operations_queue=queue)}
    async with await rig.worker(**sessions):
        async with await rig.worker(role="operations", task_queue=queue):
            await rig.client.ask(rig.session, "Hello")
        sent = await rig.client.send(rig.session, "$ touch made")
        await until(lambda: rig.items("call"))
    if tighter != "the worker's":
        await signal(rig, said("Careful") | {"settings": {"approvals": {"Bash": tighter}}})
    policy = {"Bash": "deny"} if tighter == "the worker's" else {}
    busy = Worker(
        await rig.connect(interceptors=[Busy()]), workspace=rig.workspace, role="operations", task_queue=queue
    )
    async with busy, await rig.worker(policy=policy, **sessions):
        if tighter == "ask":
            (call_id,) = await held(rig)
            assert not (rig.workspace / "made").exists()
            await rig.client.approve(rig.session, call_id)
        await rig.client.wait(rig.session, sent)
    assert (rig.workspace / "made").exists() == (tighter == "ask")


@pytest.mark.slow
async def test_run_with_deny_stops_a_call_that_was_approved_while_no_worker_ran(rig):
    run = rig.spawn("run", "$ touch made", "--session", rig.session, "--ask", "Bash")
    await until(lambda: "dawam approve" in run.err)
    run.kill()
    await rig.dawam("approve", rig.session, "call00001")
    assert "Not run" in (await rig.dawam("run", "--session", rig.session, "--deny", "Bash")).out
    assert not (rig.workspace / "made").exists()


@pytest.mark.slow
@needs_sandbox
async def test_no_worker_runs_a_sandboxed_session_or_a_copy_of_it_without_a_sandbox(rig):
    fork, restored = f"{rig.session}-fork", f"{rig.session}-restored"
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hello")
    await rig.client.fork(rig.session, 1, new=fork)
    await rig.client.export(rig.session, rig.folder / "export.zip")
    await rig.client.restore(rig.folder / "export.zip", session=restored)
    async with await rig.worker(sandbox=False):
        for session in (rig.session, fork, restored):
            await rig.client.ask(session, f"$ touch {session} ../outside")
            assert ((rig.workspace / session).exists(), (rig.folder / "outside").exists()) == (True, False)
        await rig.client.ask(restored, "$ touch ../outside", settings=Settings(sandbox=False))
    assert (rig.folder / "outside").exists()


@needs_sandbox
@pytest.mark.slow
async def test_run_gives_an_imported_session_its_sandbox_until_it_is_told_not_to(rig):
    await rig.dawam("run", "Hello", "--session", rig.session, "--sandbox")
    await rig.dawam("export", rig.session, "export.zip")
    await rig.dawam("import", "export.zip", "--as", copy := f"{rig.session}-copy")
    for flags, escapes in [((), False), (("--no-sandbox",), True)]:
        assert (await rig.dawam("run", "$ touch inside ../outside", "--session", copy, *flags)).code == 0
        assert ((rig.workspace / "inside").exists(), (rig.folder / "outside").exists()) == (True, escapes)


@pytest.mark.slow
async def test_extraction_with_wrong_settings_closes_its_session_and_can_be_corrected(rig):
    class Count(pydantic.BaseModel):
        n: int

    rig.provider.script = [Say('{"n": 1}')]
    async with await rig.worker():
        with pytest.raises(UsageError, match="no tool 'Bsah'"):
            await rig.client.extract("One", Count, session=rig.session, settings=Settings(tools=["Bsah"]))
        await ended(rig)
        assert (await rig.client.extract("One", Count, session=rig.session, settings=Settings(tools=["Bash"]))).n == 1
