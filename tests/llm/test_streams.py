"""How adapters read replies."""

import asyncio
import json
import threading

import pytest

from dawam.activities.llm.base import ProviderError
from dawam.session.context.messages import Usage
from support.provider import Call, Raw, Say, bash, sse


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def fragment(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def calls(reply):
    return [(call.name, call.arguments) for call in reply.calls]


async def test_text_streams_and_parallel_calls_come_without_ids(server, ask, model):
    server.script = [Say(pieces=["Hel", "lo\u2028"], calls=[bash("ls"), Call("Now", ""), Call("Bad", "{")])]
    pieces = []
    reply = await ask(model, on_text=pieces.append)
    assert (pieces, reply.text, reply.stop) == (["Hel", "lo\u2028"], "Hello\u2028", "end")
    assert calls(reply) == [("Bash", '{"command": "ls"}'), ("Now", "{}"), ("Bad", "{")]
    assert {call.id for call in reply.calls} == {""}


async def test_usage_is_counted_the_same_way_for_all(server, ask, model):
    usage = Usage(input_tokens=1000, output_tokens=50, cache_read_tokens=700, cache_write_tokens=200)
    server.script = [Say("ok", usage=usage)]
    assert (await ask(model)).usage == usage


@pytest.mark.parametrize(
    ("model", "counts", "expected"),
    [
        ("deepseek:m", {"prompt_cache_hit_tokens": 8}, Usage(input_tokens=10, output_tokens=2, cache_read_tokens=8)),
        ("gemini:m", {"total_tokens": 50}, Usage(input_tokens=10, output_tokens=40)),
        ("chat:m", {"prompt_tokens": None}, None),
    ],
)
async def test_usage_in_a_servers_own_words(server, ask, model, counts, expected):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, **counts}
    server.script = [Raw(sse(chunk("stop", content="ok"), {"usage": usage}))]
    assert (await ask(model)).usage == expected


@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_reply_that_was_cut_off_or_refused_says_so(server, ask, model, stop):
    server.script = [Say("Well", [bash("rm -r build")], finish=stop)]
    assert (await ask(model)).stop == stop


async def test_refusal_text_is_the_replys_text(server, ask):
    item = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    server.script = [
        Raw(sse(chunk(refusal="No."), chunk("stop"))),
        Raw(sse({"type": "response.completed", "response": {"output": [item]}})),
    ]
    for model in "chat:m", "openai:m":
        pieces = []
        reply = await ask(model, on_text=pieces.append)
        assert (reply.text, reply.stop, pieces) == ("No.", "refusal", ["No."])


async def test_model_may_end_its_turn_with_nothing_to_say(server, ask, model):
    server.script = [Say("")]
    reply = await ask(model)
    assert (reply.text, reply.calls, reply.stop) == ("", (), "end")


async def test_split_surrogate_pair_is_joined_and_bad_characters_do_no_harm(server, ask, model):
    server.script = [Say(pieces=["a\ud83d", "\ude00b"]), Say("a\0\udc00", [Call("Bash", '{"a": "\ud800"}')])]
    pieces = []
    reply = await ask(model, on_text=pieces.append)
    assert pieces == ["a", "😀b"]
    assert reply.text == "a😀b"
    reply = await ask(model)
    assert (reply.text, calls(reply)) == ("a\0\udc00", [("Bash", '{"a": "\ud800"}')])


A, B = '{"a":1}', '{"b":2}'
TWO = [("f", A), ("f", B)]


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        pytest.param([fragment(A, "f", index=0, id="x"), fragment(B, "f", index=0, id="y")], TWO, id="same index"),
        pytest.param([fragment(A, "f", index=0, id="x"), fragment(B, "f", index=1, id="x")], TWO, id="same id"),
        pytest.param([fragment(A, "f", index=0, id="x"), fragment(B, "f", index=0, id="x")], TWO, id="same both"),
        pytest.param([fragment(A, "f"), fragment(B, "f", id="")], TWO, id="neither"),
        pytest.param(
            [fragment("", "f", index=0), fragment("", "f", index=1), fragment(B, index=1), fragment(A, index=0)],
            TWO,
            id="interleaved",
        ),
        pytest.param([fragment(A[:3], "f", id="x"), fragment(A[3:], id="y")], TWO[:1], id="new id on each fragment"),
        pytest.param(
            [fragment(part, "f", id="x") for part in ('{"a":', "{}", "}", "")], [("f", '{"a":{}}')], id="echo"
        ),
        pytest.param([fragment(A, "f", id="x"), fragment(A, "f", id="x")], TWO[:1], id="whole call twice"),
        pytest.param([fragment({"a": 1}, "f"), fragment("", index=1)], [("f", '{"a": 1}')], id="object and blank"),
        pytest.param([fragment("{}", "f"), fragment(A, "f")], [("f", "{}"), ("f", A)], id="no arguments, then some"),
    ],
)
async def test_chat_calls_are_told_apart_however_a_server_labels_them(server, ask, fragments, expected):
    server.script = [Raw(sse(*fragments, chunk("stop"), "[DONE]"))]
    reply = await ask("chat:m")
    assert (calls(reply), reply.stop) == (expected, "end")


@pytest.mark.parametrize("labels", [{}, {"id": "x"}, {"id": "x", "name": "f"}], ids=["bare", "id", "id and name"])
@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param(["{}", '{"a":', "1}"], id="stand-in first"),
        pytest.param(["{}", A], id="stand-in, then whole"),
        pytest.param(["null", '{"a":', "1}"], id="null first"),
        pytest.param(['{"a":', "1}", A], id="whole once more"),
        pytest.param(['{"a', '{"a":', A], id="growing copies"),
        pytest.param(["{}", '{"a":', "1}", A], id="both"),
    ],
)
async def test_arguments_are_read_past_placeholders_and_copies(server, ask, labels, pieces):
    first, *rest = pieces
    fragments = [fragment(first, "f", index=0, id="x"), *(fragment(piece, index=0, **labels) for piece in rest)]
    server.script = [Raw(sse(*fragments, chunk("tool_calls"), "[DONE]"))]
    assert calls(await ask("chat:m")) == [("f", A)]


@pytest.mark.parametrize(("written", "read"), [("{}" + A, A), (A + "{}", A), (A + B, A + B), ('{}{"a"', '{}{"a"')])
async def test_placeholder_is_dropped_in_each_protocol_and_nothing_is_guessed(server, ask, model, written, read):
    server.script = [Say(calls=[Call("f", written)])]
    assert calls(await ask(model)) == [("f", read)]


async def test_opaque_reasoning_details_are_kept_as_they_came(server, ask):
    details = [{"type": "reasoning.encrypted", "data": data, "index": 0, "new": {"a": None}} for data in "xy"]
    server.script = [Raw(sse(chunk(reasoning_details=details), chunk("stop", content="ok")))]
    assert (await ask("chat:m")).replay == {"reasoning_details": details}


@pytest.mark.parametrize("block", [{"thinking": "Hmm"}, {"thinking": "a\0", "signature": "s"}], ids=["unsigned", "NUL"])
async def test_thinking_that_cannot_go_back_is_not_kept(server, ask, block):
    events = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", **block}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": "ok"}},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
        {"type": "message_stop"},
    ]
    server.script = [Raw(sse(*events))]
    reply = await ask("anthropic:m")
    assert (reply.text, reply.replay) == ("ok", None)


async def test_byte_order_mark_comments_crlf_and_split_characters(server, ask):
    event = json.dumps(chunk(content="é😀"), ensure_ascii=False)
    body = f"\ufeffdata:{event}\r\n\r\n: still here\r\n\r\ndata: [DONE]\r\n\r\n".encode()
    server.script = [Raw([bytes([byte]) for byte in body])]
    assert (await ask("chat:m")).text == "é😀"


@pytest.mark.parametrize("content_type", ["application/json", "text/plain; charset=latin-1", "Text/Event-Stream", ""])
@pytest.mark.parametrize("start", ["", "\ufeff\n\n", ": waiting\n\n", "id: 1\n"])
async def test_event_stream_is_read_under_any_content_type(server, ask, content_type, start):
    body = f"{start}data: {json.dumps(chunk('stop', content='é'), ensure_ascii=False)}\n\n".encode()
    server.script = [Raw([body[:2], body[2:]], content_type=content_type)]
    assert (await ask("chat:m")).text == "é"


async def test_mislabelled_stream_is_passed_on_as_it_comes(server, ask):
    server.script = [Raw(sse(chunk(content="Hel")), content_type="application/json", then_repeat=": more\n\n")]
    first = asyncio.get_running_loop().create_future()
    attempt = asyncio.create_task(ask("chat:m", on_text=first.set_result))
    assert await asyncio.wait_for(first, 10) == "Hel"
    attempt.cancel()
    await asyncio.wait([attempt])


async def test_error_of_the_text_callback_is_not_blamed_on_the_provider(server, ask):
    server.script = [Say("ok")]
    with pytest.raises(ValueError, match="invalid literal"):
        await ask("chat:m", on_text=int)


async def test_connection_is_reused_between_turns(server, ask, model):
    server.script = lambda seen: Say("ok")
    for _ in range(3):
        await ask(model)
    assert len({seen.port for seen in server.requests}) == 1


async def test_connections_are_reused_by_sessions_that_take_turns_together(server, ask):
    together = threading.Barrier(10, timeout=30)
    server.script = lambda seen: Say(str(together.wait()))
    for _ in range(3):
        await asyncio.gather(*(ask("chat:m") for _ in range(10)))
    assert len({seen.port for seen in server.requests}) < 20


@pytest.mark.slow
async def test_many_sessions_stream_at_once(server, ask):
    together = threading.Barrier(120, timeout=30)
    server.script = lambda seen: Say(str(together.wait()))
    replies = await asyncio.gather(*(ask("chat:m", stall_timeout=60) for _ in range(120)))
    assert {reply.text for reply in replies} == set(map(str, range(120)))


@pytest.mark.parametrize("pieces", [[], ["Hel"]])
async def test_cancelling_closes_the_request_within_a_second(server, ask, model, pieces):
    server.script = [Say(pieces=pieces, stall=True), Say("ok")]
    received = []
    attempt = asyncio.create_task(ask(model, on_text=received.append))
    while not attempt.done() and not (server.requests and received == pieces):  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    attempt.cancel()
    assert await asyncio.to_thread(server.requests[0].closed.wait, 1)
    with pytest.raises(asyncio.CancelledError):
        await attempt
    assert (await ask(model)).text == "ok"


async def test_reply_does_not_wait_for_a_server_that_holds_a_finished_stream_open(server, ask):
    server.script = [Raw(sse(chunk("stop", content="ok"), "[DONE]"), then_repeat=": more\n\n")]
    async with asyncio.timeout(10):
        assert (await ask("chat:m")).text == "ok"


@pytest.mark.slow
async def test_slow_stream_is_not_a_stall(server, ask):
    server.script = [Say(pieces="x" * 55, delay=0.02)]
    assert len((await ask("chat:m", stall_timeout=0.25)).text) == 55


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply",
    [Say(stall=True), Say("Hel", stall=True), Raw("", then_repeat=': wait\n\nevent: ping\ndata: {"type":"ping"}\n\n')],
    ids=["no bytes", "midway", "keep-alives alone"],
)
async def test_stall_is_a_transient_failure(server, ask, reply):
    server.script = [reply]
    with pytest.raises(ProviderError, match="stalled") as caught:
        await ask("anthropic:m", stall_timeout=0.2)
    assert caught.value.kind == "transient"


async def test_reply_names_the_model_that_answered(server, ask, model):
    server.script = [Say("Hello")]
    assert (await ask(model)).model == "model-dated"
