"""How adapters fail."""

import json
import socket
import time
import traceback
from email.utils import formatdate

import pytest

from dawam.activities.llm.base import ProviderError
from dawam.session.context.messages import UserMessage
from support.provider import Call, Fail, Raw, Say, sse


@pytest.fixture
def failure(server, ask):
    async def failure(model, reply, *messages):
        server.script = [reply]
        with pytest.raises(ProviderError) as caught:
            await ask(model, *messages)
        return caught.value

    return failure


def body(status, content, **headers):
    return Raw(json.dumps(content), status, "application/json", headers)


SPEND = {"type": "rate_limit_error", "message": "No", "details": {"error_code": "enforced_spend_limit_reached"}}
GEMINI = [{"error": {"code": 429, "message": "You exceeded your quota, check quota", "status": "RESOURCE_EXHAUSTED"}}]


@pytest.mark.parametrize(
    ("reply", "kind", "retry_after"),
    [
        *((Fail(status, "No"), "transient", None) for status in (408, 409, 429, 500, 503, 529)),
        *((Fail(status, "No"), "permanent", None) for status in (400, 401, 402, 403, 404, 422)),
        (Fail(500, "No", headers={"x-should-retry": "false"}), "permanent", None),
        (Fail(400, "No", headers={"x-should-retry": "true"}), "transient", None),
        (Fail(402, "No", headers={"Retry-After": "3"}), "transient", 3),
        (Fail(429, "No", headers={"retry-after-ms": "1500", "Retry-After": "9"}), "transient", 1.5),
        *((Fail(429, "No", headers={"Retry-After": odd}), "transient", None) for odd in ("soon", "nan", "inf", "-1")),
        (Fail(429, "No", headers={"Retry-After": "Thu, 01 Jan 2015 00:00:00 GMT"}), "transient", 0),
        (Fail(429, "No", code="insufficient_quota", headers={"Retry-After": "1"}), "permanent", None),
        (Fail(429, "No", code="project_spend_limit_exceeded"), "permanent", None),
        (body(429, {"error": SPEND}), "permanent", None),
        (Fail(429, "You have reached your monthly usage limit"), "permanent", None),
        (Fail(429, "monthly usage limit", headers={"Retry-After": "1382400"}), "transient", 1382400),
        (body(429, GEMINI, **{"Retry-After": "2"}), "transient", 2),
        (Fail(429, "Your input token count per minute is too high"), "transient", None),
        (Fail(400, "No", code="context_length_exceeded"), "overflow", None),
        (Fail(400, "The input token count (9) exceeds the maximum"), "overflow", None),
        (Fail(400, "input length and `max_tokens` exceed context limit"), "overflow", None),
        (Fail(500, "Context size has been exceeded."), "overflow", None),
        (Fail(413, "Too many bytes"), "overflow", None),
        (body(200, {"error": {"code": 502, "message": "No"}}), "transient", None),
        (Raw(json.dumps({"error": {"code": "insufficient_quota"}})), "permanent", None),
        (Fail(429, "Please try again in 1m30.5s."), "transient", 90.5),
        (Fail(429, "Please try again in 250ms."), "transient", 0.25),
        (Raw("<html>Sign in</html>", 200, "text/html"), "permanent", None),
        (Raw("", 307, "text/plain", {"location": "/elsewhere"}), "permanent", None),
        (Raw(b"\xff\0", 502, "text/plain"), "transient", None),
        (Raw("not gzip", headers={"content-encoding": "gzip"}), "transient", None),
    ],
)
async def test_errors_are_told_apart_after_one_attempt(server, failure, reply, kind, retry_after):
    error = await failure("chat:m", reply)
    assert (error.kind, error.retry_after, len(server.requests)) == (kind, retry_after, 1)


async def test_retry_after_may_be_a_date(failure):
    error = await failure(
        "chat:m", Fail(503, "No", headers={"Retry-After": formatdate(time.time() + 600, usegmt=True)})
    )
    assert 500 < error.retry_after <= 600


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Fail(404, "No model m"), "No model m (HTTP 404; check the model's name and DAWAM_CHAT_BASE_URL)"),
        (body(400, {"error": "Plain"}), "Plain (HTTP 400)"),
        (body(400, {"detail": "Detail"}), "Detail (HTTP 400)"),
        (body(400, [{"error": {"message": "Listed"}}]), "Listed (HTTP 400)"),
        (body(429, {"error": {"message": "Failed", "metadata": {"raw": "busy"}}}), "Failed: busy (HTTP 429)"),
        (Raw("<html>...</html>", 502, "text/html"), "Bad Gateway (HTTP 502)"),
    ],
)
async def test_message_is_the_providers(failure, reply, message):
    assert str(await failure("chat:m", reply)) == message


async def test_overflow_is_recognized_in_each_protocol(server, failure, model):
    server.context_window = 1000
    assert (await failure(model, Say("ok"), UserMessage("x" * 5000))).kind == "overflow"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (Fail(529, "Went wrong"), "transient"),
        (Fail(400, "Went wrong", code="rate_limit_exceeded"), "transient"),
        (Fail(400, "Went wrong"), "permanent"),
        *((Fail(500, "Went wrong", code=code), "permanent") for code in ("bio_policy", "unsupported_value")),
        (Fail(429, "Went wrong", code="insufficient_quota"), "permanent"),
        (Fail(400, "Went wrong", code="context_length_exceeded"), "overflow"),
    ],
)
async def test_error_inside_a_stream_is_classified(failure, model, error, kind):
    found = await failure(model, Say("Hel", [Call("Bash", '{"comm')], error=error))
    assert (found.kind, str(found)) == (kind, "Went wrong")


HALF_CALL = {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"name": "Bash", "arguments": '{"c'}}]}}]}
BEGUN_CALL = {"type": "response.output_item.added", "item": {"type": "function_call"}}


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        ("chat:m", Raw(sse(HALF_CALL, {"error": {"code": 502}, "choices": [{"finish_reason": "error"}]}, "[DONE]"))),
        ("chat:m", Raw(sse(HALF_CALL, {"choices": [{"finish_reason": "error"}]}, "[DONE]"))),
        ("chat:m", Raw(sse(HALF_CALL, "[DONE]"))),
        ("chat:m", Raw(sse({"choices": [{"delta": {"content": "Hel"}}]}))),
        ("chat:m", Say(finish="tool_calls")),
        ("openai:m", Raw(sse({"type": "error", "code": "server_error", "message": "No"}))),
        ("openai:m", Raw(sse(BEGUN_CALL, {"type": "response.completed", "response": {"output": []}}))),
        ("anthropic:m", Raw(sse({"type": "message_stop"}))),
        ("anthropic:m", Say("x", [Call("Bash")], finish="schema_enforcement_failed")),
    ],
)
async def test_broken_response_is_never_a_reply(failure, model, reply):
    assert (await failure(model, reply)).kind == "transient"


@pytest.mark.parametrize(
    "reply",
    [
        Say("Hel", reasoning=True, cut=True),
        Raw(""),
        Raw(sse("[DONE]")),
        Raw(sse("{")),
        Raw(sse("7")),
        Raw(sse("[" * 9999)),
    ],
    ids=["cut", "empty", "only done", "not JSON", "no object", "deep"],
)
async def test_stream_that_ends_early_or_is_garbage_is_a_transient_failure(failure, model, reply):
    assert (await failure(model, reply)).kind == "transient"


async def test_response_that_fills_the_window_is_overflow(failure):
    assert (await failure("anthropic:m", Say("x", finish="model_context_window_exceeded"))).kind == "overflow"


async def test_error_holds_no_key_or_address_even_where_it_is_shortened(server, failure):
    error = await failure("openai:m", Fail(401, f"{server.url}/v1/responses on 127.0.0.1 \0 " + server.key * 500))
    recorded = "".join(traceback.format_exception(error))
    assert "check OPENAI_API_KEY" in recorded
    assert len(str(error)) < 2100
    for secret in server.key[:12], server.key[-12:], "127.0.0.1", "\0":
        assert secret not in recorded


async def test_unreachable_provider_is_named_by_its_variable(failure, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        error = await failure("anthropic:m", Say("ok"))
    assert error.kind == "transient"
    assert "Check ANTHROPIC_BASE_URL" in str(error)
    assert "127.0.0.1" not in "".join(traceback.format_exception(error))


async def test_certificates_are_loaded_for_https_only(server, ask, failure, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    server.script = [Say("ok")]
    assert (await ask("chat:m")).text == "ok"
    monkeypatch.setenv("DAWAM_CHAT_BASE_URL", server.url.replace("http:", "https:"))
    assert "SSL_CERT_FILE" in str(await failure("chat:m", Say("ok")))
