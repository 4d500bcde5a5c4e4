"""The ids under which a call and its result are sent back to the provider."""

from dataclasses import replace

import pytest

from dawam.session.context.messages import UserMessage
from support.provider import Call, Say
from support.provider_turns import ASK, calling, chat_call, recorded

SIGNATURE = {"type": "reasoning.encrypted", "data": "opaque", "format": "google-gemini-v1", "index": 0}
GEMINI = "openrouter:google/gemini-3-pro"


def ids(seen):
    called = [call[0] for message in seen.messages for call in message.calls]
    assert list(seen.results) == called
    return called


@pytest.fixture
def sent_back(server, ask):
    """Plays a turn for each list of ids, and gives those of the request that follows."""

    async def sent_back(model, *turns, **changes):
        server.script = [*(Say("", [Call("Bash", id=one) for one in turn], reasoning=True) for turn in turns), Say("k")]
        history, made = [ASK], 0
        for turn in turns:
            assistant, *results = recorded(await ask(model, *history), first=made + 1)
            history += [replace(assistant, **changes), *results]
            made += len(turn)
        await ask(model, *history)
        assert list(server.requests[-1].results.values()) == [f"result of call{n + 1:05}" for n in range(made)]
        return ids(server.requests[-1])

    return sent_back


@pytest.mark.parametrize("changes", [{}, {"rebased": True}])
async def test_providers_own_ids_go_back(sent_back, model, changes):
    long = "chatcmpl-tool-" + "f" * 32
    assert await sent_back(model, ["toolu_1", long], ["c-3"], **changes) == ["toolu_1", long, "c-3"]


async def test_only_the_first_call_keeps_a_repeated_id(sent_back, model):
    assert await sent_back(model, ["x", "x"], ["x", "y"]) == ["x", "call00002", "call00003", "y"]


@pytest.mark.parametrize("odd", ["", "a b", "é", "a\0", "\ud800", "a\n", "x" * 200], ids=ascii)
async def test_invalid_id_gives_way_to_ours_and_the_reasoning_is_kept(server, sent_back, model, odd):
    assert await sent_back(model, [odd, "fine"]) == ["call00001", "fine"]
    assert server.requests[-1].messages[1].reasoning


async def test_id_that_imitates_ours_cannot_collide_with_a_later_one(sent_back, model):
    assert await sent_back(model, ["call00002"], [""]) == ["call00001", "call00002"]


async def test_kimis_ids_go_back_in_the_protocols_that_allow_them(sent_back, model):
    expected = "call00001" if model.startswith("anthropic") else "functions.Bash:0"
    assert await sent_back(model, ["functions.Bash:0"]) == [expected]


async def test_message_without_its_replay_goes_back_under_our_ids(sent_back, model):
    assert await sent_back(model, ["a", "b"], replay=None) == ["call00001", "call00002"]


def signed_ids(seen):
    return [detail.get("id") for message in seen.body["messages"] for detail in message.get("reasoning_details", ())]


@pytest.mark.parametrize(("theirs", "first"), [("tool_Bash_a1", "tool_Bash_a1"), ("", "call00001"), ("é", "call00001")])
async def test_signature_names_its_call_whichever_id_that_has(server, ask, theirs, first):
    server.script = lambda _: chat_call({"reasoning_details": [{**SIGNATURE, "id": theirs}]}, id=theirs)
    history = [ASK]
    for number in 1, 2, 3:
        history += recorded(await ask(GEMINI, *history), first=number)
    assert signed_ids(server.requests[-1]) == ids(server.requests[-1]) == [first, "call00002"]


async def test_signature_that_was_stored_without_the_providers_ids_names_our_id(server, ask):
    server.script = [Say("ok")]
    assistant, result = calling("Bash")
    await ask(GEMINI, ASK, replace(assistant, replay={"reasoning_details": [{**SIGNATURE, "id": "tool_1"}]}), result)
    assert server.requests[0].body["messages"][2]["reasoning_details"] == [{**SIGNATURE, "id": "call00001"}]


async def test_reasoning_keeps_an_id_that_is_its_own(server, ask):
    detail = {"type": "reasoning.encrypted", "data": "opaque", "format": "openai-responses-v1", "id": "rs_1"}
    server.script = [chat_call({"reasoning_details": [detail]}, id="call_a"), Say("ok")]
    await ask("openrouter:openai/m", ASK, *recorded(await ask("openrouter:openai/m")), UserMessage("And?"))
    assert signed_ids(server.requests[1]) == ["rs_1"]
