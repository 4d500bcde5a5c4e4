"""What a backend team uses: images, typed answers, typed context, and its tools' errors."""

import asyncio
import base64
import io
import json
import logging
import uuid
from typing import Annotated

import PIL.Image
import pytest
from pydantic import BaseModel, Field, PlainSerializer, SecretStr, field_validator

from dawam import Agent, Image, Settings, ToolContext, ToolError, UsageError, tool
from support.durable import signal
from support.hosts import calling, held, results
from support.provider import Call, Fail, Say
from support.rig import until


def png(width=40, height=30):
    PIL.Image.effect_noise((width, height), 60).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def part(data):
    return {"type": "image", "media_type": "image/png", "data": data}


async def history_bytes(rig):
    return len((await rig.temporal.get_workflow_handle(rig.session).fetch_history()).to_json())


@pytest.mark.slow
async def test_clients_image_is_scaled_shown_kept_out_of_history_and_exported(rig):
    rig.provider.script = lambda _: Say("Seen")
    async with await rig.worker():
        await rig.client.ask(rig.session, ["Like this", Image(png(3000, 100), name="shot.png")])
        assert await history_bytes(rig) < 60_000
        await rig.client.export(rig.session, path := rig.folder / "export.zip")
        await rig.client.stop(rig.session)
        await rig.client.remove(rig.session)
        copy = await rig.client.restore(path, session=f"{rig.session}-copy")
        await rig.client.ask(copy, "Again")
    (image,) = (await rig.items("input", copy))[0].images
    assert PIL.Image.open(io.BytesIO(await rig.client._connection.store.get(image.blob))).size == (2000, 67)
    assert [sum(one.images for one in request.messages) for request in rig.provider.requests] == [1, 1]
    assert "Like this\n[Image: shot.png]" in rig.provider.requests[0].text


@pytest.mark.slow
async def test_plain_signal_carries_images_and_what_is_no_image_is_rejected_by_name(rig):
    rig.provider.script = lambda _: Say("Seen")
    good = part(base64.encodebytes(png()).decode())
    payloads = {
        "text": ([good, part(base64.b64encode(b"%PDF").decode())], "image 2: it is not a PNG"),
        "base64": ([part("data:image/png;base64,AAAA") | {"name": "a.png"}], "a.png: its data is not plain base64"),
        "many": ([good] * 21, "20 images at most"),
    }
    for input_id, (payload, _) in payloads.items():
        await signal(rig, {"id": input_id, "type": "external-input", "payload": payload})
    stolen = {"blob": "blobs/other/a", "media_type": "image/png", "size": 1, "name": "a"}
    await signal(rig, {"id": "stolen", "type": "external-input", "payload": "Hi", "images": [stolen]})
    for input_id in ("one", "two", "two"):
        await signal(rig, {"id": input_id, "type": "external-input", "payload": [good], "delivery": "queue"})
    async with await rig.worker():
        assert (await rig.client.wait(rig.session, "two")).text == "Seen"
        for input_id, (_, why) in (payloads | {"stolen": (None, "no such field")}).items():
            answer = await rig.client.wait(rig.session, input_id)
            assert (answer.state, why in answer.text) == ("rejected", True), answer.text
    assert sum(one.images for one in rig.provider.requests[-1].messages) == 2


@pytest.mark.parametrize(
    ("message", "why"),
    [
        ([Image(b"%PDF", "a.pdf")], "a.pdf"),
        ([Image("a.png")], "bytes"),
        ([7], "int"),
        (b"\x89PNG", "dawam.Image, not bytes"),
    ],
)
async def test_client_refuses_what_is_no_image_before_it_sends(rig, message, why):
    with pytest.raises(UsageError, match=why):
        await rig.client.send(rig.session, message)
    assert rig.session not in await rig.client.sessions()


async def test_client_says_that_a_dict_is_no_settings(rig):
    with pytest.raises(UsageError, match=r"a dawam\.Settings, not dict"):
        await rig.client.ask(rig.session, "Hi", overrides={"context": 1})


async def test_worker_warns_of_agents_that_expose_puts_out_of_reach(rig, caplog):
    for expose, is_warned in ((["Bash", "Agent"], False), (["Bash"], True)):
        async with await rig.worker(agents=[Agent("billing", description="Refunds")], expose=expose):
            assert ("expose leaves out the tool Agent" in caplog.text) == is_warned


async def test_text_only_model_still_answers_a_message_with_an_image(rig):
    def script(request):
        has_image = any(one.images for one in request.messages)
        return Fail(400, "This model does not support image input") if has_image else Say("Blind")

    rig.provider.script = script
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, Image(png()))).text == "Blind"


async def test_tool_returns_images_alone_or_with_text_and_a_broken_one_says_that_it_ran(rig):
    values = {"alone": Image(png()), "both": ["Sales", Image(png())], "broken": ["Sales", Image(b"")]}
    rig.provider.script = calling(*map(Call, values))
    async with await rig.worker(tools=[tool(returning(value), name=name) for name, value in values.items()]):
        await rig.client.ask(rig.session, "Go")
    alone, both, broken = await results(rig)
    assert (len(alone.images), len(both.images), both.text) == (1, 1, "Sales")
    assert (broken.is_error, "It ran" in broken.text, "Sales" in broken.text) == (True, True, True)


def returning(value):
    return lambda: value


class Resolution(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def _round(cls, amount):
        if amount % 10:
            raise ValueError("it must be a multiple of ten")
        return amount


@pytest.mark.slow
async def test_typed_answer_has_tools_earns_corrections_and_is_the_same_on_a_retry(rig):
    replies = [Say(calls=[Call("look")]), Say("Seven"), Say('{"amount": 7}'), Say('{"amount": 10}'), Say("Plain")]
    rig.provider.script = lambda _: replies.pop(0)
    async with await rig.worker(tools=[tool(returning("seven"), name="look")]):
        for _ in range(2):
            answer = await rig.client.ask(rig.session, "Close it", output=Resolution, input_id="a" * 256)
            assert answer.output == Resolution(amount=10)
        assert (await rig.client.ask(rig.session, "Thanks")).text == "Plain"
    assert "multiple of ten" in rig.provider.requests[3].new[-1].text


@pytest.mark.slow
async def test_pattern_that_only_pydantic_reads_earns_a_correction(rig):
    class Customer(BaseModel):
        name: str = Field(pattern=r"^\p{L}+$")

    rig.provider.script = [Say('{"name": "7"}'), Say('{"name": "Zoë"}')]
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "Who?", output=Customer)).output.name == "Zoë"


@pytest.mark.slow
async def test_typed_answer_that_never_passes_its_validators_fails_with_their_words(rig):
    rig.provider.script = lambda _: Say('{"amount": 7}')
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Close it", output=Resolution)
    assert (answer.state, answer.output, len(rig.provider.requests)) == ("failed", None, 3)
    assert "multiple of ten" in answer.text


class Tenant(BaseModel, strict=True):
    id: uuid.UUID


class Desk:
    def __init__(self):
        self.paid = []

    async def refund(self, amount: int, call: ToolContext[Tenant]):
        self.paid.append((amount, call.context.id, call.call_id, call.input_id))


@pytest.mark.slow
async def test_bound_method_gets_its_typed_context_and_the_approvers_arguments_once(rig):
    desk, tenant = Desk(), Tenant(id=uuid.uuid4())
    rig.provider.script = calling(Call("refund", {"amount": 500}))
    refund = tool(desk.refund, needs_approval=lambda amount, call: amount > 100 and call.session == rig.session)
    async with await rig.worker(tools=[refund]):
        assert (await rig.client.ask(rig.session, "Refund")).state == "rejected"
        await rig.client.send(rig.session, "Go", input_id="a", overrides=Settings(context=tenant))
        (call_id,) = await until(lambda: held(rig))
        for _ in range(2):
            await rig.client.approve(rig.session, call_id, arguments={"amount": 120}, by="u-1", input_id="ok")
        await rig.client.wait(rig.session, "a")
    assert desk.paid == [(120, tenant.id, call_id, "a")]
    assert "call" not in json.dumps(rig.provider.requests[0].body["tools"][0]["function"]["parameters"])


@pytest.mark.slow
async def test_decision_under_the_id_of_another_input_is_refused_and_not_taken_for_a_retry(rig):
    rig.provider.script = calling(Call("pay"), Call("pay"))
    async with await rig.worker(tools=[tool(returning("Paid"), name="pay", needs_approval=True)]):
        await rig.client.send(rig.session, "Go", input_id="ticket")
        first, second = await until(lambda: held(rig))
        await rig.client.approve(rig.session, first, input_id="ok")
        approve, deny = rig.client.approve, rig.client.deny
        for decide, call_id, taken in ((approve, second, "ok"), (deny, first, "ok"), (approve, second, "ticket")):
            with pytest.raises(UsageError, match=f"'{taken}' is already used by another input"):
                await decide(rig.session, call_id, input_id=taken)
        assert list(await held(rig)) == [second]


def test_context_with_a_secret_is_refused_unless_its_model_reveals_that():
    class Account(BaseModel):
        keys: list[SecretStr]

    class Revealed(BaseModel):
        key: Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")]

    with pytest.raises(ValueError, match="it has a secret"):
        Settings(context=Account(keys=["k"]))
    assert Settings(context=Revealed(key="k")).context == {"key": "k"}


@pytest.mark.slow
async def test_errors_that_asyncio_treats_apart_are_bugs_like_any_other(rig, caplog):
    def no_match():
        return next(iter([]))

    async def lost_connection():
        reply = asyncio.Future()
        reply.cancel()
        await reply

    rig.provider.script, hooked = calling(Call("no_match"), Call("lost_connection")), []
    tools = [tool(no_match), tool(lost_connection)]
    async with await rig.worker(tools=tools, on_tool_error=lambda _, call: hooked.append(call.call_id)):
        await rig.client.ask(rig.session, "Go")
    stopped, cancelled = await results(rig)
    assert (stopped.text, cancelled.text) == ("RuntimeError", "CancelledError")
    assert sorted(hooked) == [stopped.call_id, cancelled.call_id]
    assert "in no_match" in caplog.text and "in lost_connection" in caplog.text


def raising(error):
    def run():
        raise error

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "told"),
    [
        (None, "KeyError"),
        (returning(None), "KeyError"),
        (returning("Later"), "Later"),
        (raising(OSError()), "failed"),
    ],
)
async def test_bug_is_logged_and_hooked_but_a_tool_error_and_a_timeout_only_reach_the_model(rig, caplog, hook, told):
    async def slow():
        await asyncio.Event().wait()

    async def on_tool_error(error, call):
        seen.append((type(error), call.call_id))
        return hook()

    seen, errors = [], {"meant": ToolError("No such order"), "bug": KeyError("secret")}
    tools = [*(tool(raising(error), name=name) for name, error in errors.items()), tool(slow, timeout=0.05)]
    rig.provider.script = calling(*map(Call, [*errors, "slow"]))
    async with await rig.worker(tools=tools, on_tool_error=hook and on_tool_error):
        await rig.client.ask(rig.session, "Go")
    meant, bug, late = await results(rig)
    assert (meant.text, told in bug.text, "Timed out after 0.05" in late.text) == ("No such order", True, True)
    assert meant.is_error and bug.is_error and late.is_error
    assert seen == ([(KeyError, bug.call_id)] if hook else [])
    logged = "".join(record.getMessage() for record in caplog.records if record.levelno == logging.ERROR)
    assert ("KeyError" in logged, "No such order" in logged) == (True, False)
