"""Workers change, or die, under an open session."""

import pydantic
import pytest

from dawam import Settings, UsageError, tool
from support.durable import held
from support.hosts import calling, results, start_worker
from support.provider import Call
from support.rig import until

CREDIT = Call("credit", {"amount": 200, "account": "gift-card"})


def credit_tool(field, credited, extra=None, **options):
    config = pydantic.ConfigDict(extra=extra) if extra else None
    model = pydantic.create_model("Credit", __config__=config, amount=int, **{field: (str, "main")})

    def credit(arguments: model) -> str:
        credited.append(getattr(arguments, field))
        return "credited"

    return tool(needs_approval=True, **options)(credit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "field", "version", "told"),
    [
        (None, "wallet", 1, "account: Extra inputs"),
        ("ignore", "wallet", 1, "account: Extra inputs"),
        (None, "account", 2, "has version 1; supported: 2"),
        ("ignore", "account", 1, "credited"),
    ],
)
async def test_approved_call_runs_with_just_its_arguments_or_fails(rig, extra, field, version, told):
    rig.provider.script, credited = calling(CREDIT), []
    async with await rig.worker(tools=[credit_tool("account", credited, extra)]):
        sent = await rig.client.send(rig.session, "Go")
        (call_id,) = await held(rig)
    async with await rig.worker(tools=[credit_tool(field, credited, extra, version=version)]):
        await rig.client.approve(rig.session, call_id)
        await rig.client.wait(rig.session, sent)
    assert told in (await results(rig))[0].text
    assert credited == (["gift-card"] if told == "credited" else [])


@pytest.mark.parametrize("version", [0, "2", 1.5])
def test_version_is_a_whole_number(version):
    with pytest.raises(UsageError, match="its version must be a whole number"):
        credit_tool("account", [], version=version)


async def test_open_session_takes_up_a_deploy_with_its_next_input(rig):
    rig.provider.script = calling()
    async with await rig.worker(tools=[credit_tool("account", [])], defaults=Settings(system_prompt="Old.")):
        await rig.client.ask(rig.session, "Hello")
    tools = [credit_tool("wallet", []), tool(lambda: "", name="added")]
    async with await rig.worker(tools=tools, defaults=Settings(system_prompt="New.", model="chat:other")):
        await rig.client.ask(rig.session, "Again")
    seen = rig.provider.requests[-1]
    assert (seen.tools, seen.model, seen.system[:4]) == (["credit", "added"], "scripted", "New.")
    assert "wallet" in str(seen.body["tools"]) and "account" not in str(seen.body["tools"])


FATAL = """
import os, dawam

@dawam.tool(retry_safe=True)
def fatal() -> str:
    with open("starts", "a") as file:
        file.write("x")
    os._exit(1)
"""


@pytest.mark.slow
async def test_tool_that_kills_its_worker_is_tried_three_times_and_the_model_is_told(rig):
    (rig.workspace / "mine.py").write_text(FATAL)
    rig.provider.script = calling(Call("fatal"))
    sent = await rig.client.send(rig.session, "Go")
    for _ in range(3):
        await rig.spawn("worker", "--task-queue", rig.queue, "--tools", "mine:fatal").ended()
    worker = await start_worker(rig, "--tools", "mine:fatal")
    (result,) = await until(lambda: results(rig))
    assert "died each of the 3 times" in result.text
    assert (await rig.client.wait(rig.session, sent)).text == "Done"
    assert ((rig.workspace / "starts").read_text(), worker.code) == ("xxx", None)
