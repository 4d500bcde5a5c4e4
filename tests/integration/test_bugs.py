"""An exception of the application's code may quote a secret. Only the host's logger gets its message."""

from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from dawam import ModelTranslator, Settings, Tool, ToolContext, ToolError, UsageError, Work, tool
from support.hosts import history_bytes, run_calls
from support.provider import Call, Say
from support.rig import until

SECRET = "tok-made-up-51"


def leak(*_):
    raise RuntimeError(f"Illegal header value b'Bearer {SECRET}'")


class Nothing(BaseModel):
    """Do nothing."""


class Plans(ModelTranslator[Nothing]):
    name, arguments, plan = "plans", Nothing, leak


class Formats(ModelTranslator[Nothing]):
    name, arguments, format = "formats", Nothing, leak

    def plan(self, call):
        return [Work(type="leaks")]


class Leaks:
    type, versions = "leaks", [1]

    async def run(self, operation, context):
        leak()


class Unprintable:
    __str__ = leak


async def assert_only_logged(rig, caplog, places):
    assert SECRET.encode() not in await history_bytes(rig)
    assert SECRET not in repr([await rig.items(), rig.provider.requests])
    logged = [record.getMessage() for record in caplog.records if SECRET in record.getMessage()]
    assert {message.partition(" raised")[0] for message in logged} == places


async def test_model_gets_only_the_type_unless_it_is_a_tool_error(rig, caplog):
    @tool
    def runs():
        leak()

    @tool
    def validates(value: Annotated[int, AfterValidator(lambda _: leak())]): ...

    @tool
    def returns():
        return Unprintable()

    @tool
    def refuses():
        raise ToolError("No such order")

    async with await rig.worker(tools=[runs, validates, returns, refuses, Tool(Plans()), Tool(Formats(), [Leaks()])]):
        calls = Call("runs"), Call("validates", {"value": 1}), Call("plans"), Call("formats")
        *bugs, returned, refused = await run_calls(rig, *calls, Call("returns"), Call("refuses"))
    assert all(bug.is_error and bug.text.endswith("RuntimeError") for bug in bugs)
    assert (returned.is_error, refused.text) == (True, "No such order")
    await assert_only_logged(
        rig, caplog, {"function/runs", "validates", "plans", "formats", "leaks", "function/returns"}
    )


@pytest.mark.slow
async def test_bug_in_needs_approval_or_in_the_type_of_the_context_is_only_logged(rig, caplog):
    @tool(needs_approval=lambda: leak())
    def pay(call: ToolContext[Annotated[int, AfterValidator(lambda number: number or leak())]]): ...

    async def held():
        return (await rig.client.status(rig.session)).pending_approvals

    rig.provider.script = lambda _: Say(calls=[Call("pay")])
    async with await rig.worker(tools=[pay]):
        with pytest.raises(UsageError, match=r"failed with RuntimeError$"):
            await rig.client.ask(rig.session, "Go", settings=Settings(context=0))
        await rig.client.send(rig.session, "Go", settings=Settings(context=1))
        await until(held)
    await assert_only_logged(rig, caplog, {"the type of the context", "needs_approval of pay"})
