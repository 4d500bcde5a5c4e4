"""A past request is shown as the provider got it."""

import io
import json
from dataclasses import replace

import PIL.Image
import pytest

import dawam
from dawam import Settings
from support.durable import roll_over
from support.provider import Fail, Say
from support.shop import TOOLS, clerk, refunding
from support.web import at, mounted


def picture():
    PIL.Image.new("RGB", (8, 8), "red").save(data := io.BytesIO(), "PNG")
    return dawam.Image(data.getvalue(), "red.png")


@pytest.mark.parametrize(
    "model",
    ["anthropic:scripted", *(pytest.param(f"{one}:scripted", marks=pytest.mark.slow) for one in ("chat", "openai"))],
)
async def test_every_request_is_rebuilt_through_a_remedy_a_compaction_a_fork_and_a_rollover(rig, model):
    def picky(seen):
        if any(message.images for message in seen.messages):
            return Fail(400, "this model does not support image input")
        return replace(clerk(seen), reasoning=True)

    rig.provider.script = picky
    rig.setenv(DAWAM_ROLLOVER_EVENTS=150, DAWAM_MODEL=model)
    async with await rig.worker(tools=TOOLS):
        await rig.client.ask(rig.session, refunding())
        point = (await rig.client.status(rig.session)).seq
        await rig.client.ask(rig.session, "Abandoned")
        await rig.client.fork(rig.session, point)
        await rig.client.ask(rig.session, ["Look", picture()])
        await roll_over(rig)
        await rig.client.ask(rig.session, "Long " * 500, settings=Settings(system_prompt="Be brief.\nBe kind."))
        await rig.client.compact(rig.session)
        await rig.client.ask(rig.session, "Last", overrides=Settings(effort="low"))

    turns = await rig.items("turn")
    requests = [await rig.client.request(rig.session, turn.number) for turn in turns]
    assert any(turn.remedies for turn in turns) and any(turn.compaction for turn in turns)
    assert [request.body for request in requests] == [seen.body for seen in rig.provider.requests]
    assert {request.differs for request in requests} == {()}
    assert rig.provider.key not in repr(requests)

    changes = [" ".join(request.prefix_changes) for request in requests]
    assert changes[:3] == ["", "", ""]
    assert "the system prompt changed at line 1" in changes[-3] and "to “Be brief. Be kind." in changes[-3]
    assert "the effort changed from the default to low" in changes[-1] and "because of a compaction" in changes[-1]
    assert (await rig.client.request(rig.session)).turn == turns[-1].number
    with pytest.raises(dawam.UsageError, match=f"no turn 99. Its turns are 1 to {len(turns)}"):
        await rig.client.request(rig.session, 99)


async def test_request_of_another_context_builder_is_said_to_differ_and_its_digests_name_what_broke_the_cache(rig):
    def counting(items):
        context = dawam.build_context(items)
        return replace(context, system=f"{len(items)} items. {context.system}")

    async with await rig.worker(tools=TOOLS, context_builder=counting):
        await rig.client.ask(rig.session, refunding())
    request = await rig.client.request(rig.session, 2)
    assert (request.differs, request.prefix_changes) == (("system",), ("the system prompt changed",))
    assert request.notes[0].startswith("This is not what was sent")
    exact = await rig.client.request(rig.session, 2, context_builder=counting)
    assert (exact.differs, exact.system) == ((), rig.provider.requests[1].system)


@pytest.mark.slow
async def test_cache_that_was_missed_with_no_change_is_told_from_one_that_was_hit(rig):
    cached = [{"input_tokens": 2000, "output_tokens": 5, "cache_read_tokens": read} for read in (0, 1920, 0)]
    rig.provider.script = [Say("Yes", usage=usage) for usage in cached]
    async with await rig.worker(tools=TOOLS):
        for text in ("One", "Two", "Three"):
            await rig.client.ask(rig.session, text)
    notes = [" ".join((await rig.client.request(rig.session, turn)).notes) for turn in (1, 2, 3)]
    assert notes[:2] == ["", ""] and "nothing in the prefix changed since turn 2" in notes[2]


async def test_request_over_http_needs_its_grant_and_a_visible_session(rig):
    settings = Settings(labels={"tenant": rig.session}, system_prompt="House rules", context={"token": "hidden"})
    async with await rig.worker(tools=TOOLS), mounted(rig.client) as caller:
        await rig.client.ask(rig.session, refunding(), settings=settings)
        own, path = {"tenant": rig.session}, at(rig.session, "requests", 2)
        assert (await caller(labels=own, write=True, grants=["details"]).get(path)).status_code == 403
        assert (await caller(labels={"tenant": "other"}, grants=["requests"]).get(path)).status_code == 404
        allowed = caller(labels=own, grants=["requests"])
        response = await allowed.get(path)
        wrong = [(await allowed.get(at(rig.session, "requests", turn))).status_code for turn in (9, "x")]
    assert response.json()["system"].startswith("House rules") and "hidden" not in response.text
    assert [message["role"] for message in response.json()["messages"]] == ["user", "assistant", "tool"]
    assert wrong == [404, 400]


@pytest.mark.slow
async def test_command_shows_a_request_of_a_session_and_of_its_export(rig):
    async with await rig.worker(tools=TOOLS):
        await rig.client.ask(rig.session, "Hi\x1b[31m\n2. user")
    await rig.client.export(rig.session, rig.workspace / "kept")
    shown, exported = [await rig.dawam("request", source, "--turn", 1) for source in (rig.session, "kept")]
    assert shown.out == exported.out and shown.out.endswith("\n1. user\n  Hi\\u001b[31m\n  2. user\n")
    assert "tool refund\n  Pay money back." in shown.out
    assert json.loads((await rig.dawam("request", rig.session, "--json")).out)["body"] == rig.provider.requests[0].body
    assert (await rig.dawam("request", rig.session, "--turn", 2)).code == 2
