"""Whatever happens to a stream, an attempt ends in a usable reply or a ProviderError."""

import asyncio
import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.providers import Providers
from dawam.session.context.messages import AssistantMessage, Request, ToolCall, ToolMessage, UserMessage
from dawam.session.text import clean
from support.provider import Raw, Say, bash, sse
from support.provider_streams import stream

SAY = Say(pieces=["Hel", "lo"], calls=[bash("ls"), bash("pwd")], reasoning=True)
REQUEST = Request("model", "", [UserMessage("Hi")])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2**70, 1.5, float("nan"), "", "x", "\0", "\ud83d", "error", "text", "stop"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "error"]), inner),
    max_leaves=3,
)
seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def attempt(server, model):
    """Gives the reply to a request that is answered with a body, or None for a ProviderError."""
    providers = Providers()
    adapter, _ = providers.resolve(model)

    def attempt(body):
        server.script = [Raw(body)]
        try:
            return runner.run(adapter.complete(REQUEST, lambda text: None))
        except ProviderError as error:
            assert clean(str(error)) == str(error) != ""
            return None

    with asyncio.Runner() as runner:
        attempt("")
        parts = stream(server.requests[0], SAY)
        attempt.events = [*parts.opening, *parts.pieces, *parts.calls, *parts.ending]
        attempt.wire = adapter.wire
        yield attempt
        runner.run(providers.aclose())


def places(value):
    """Each (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.slow
@seeded
@given(st.data())
def test_damaged_stream_gives_an_error_or_a_reply_that_can_be_stored_and_sent_back(attempt, data):
    events = json.loads(json.dumps(attempt.events))
    for _ in range(data.draw(st.integers(1, 3))):
        found = list(places(events))
        container, key = found[data.draw(st.integers(0, len(found) - 1))]
        if data.draw(st.booleans()):
            container[key] = data.draw(VALUES)
        else:
            del container[key]
    if reply := attempt(sse(*(event if event == "[DONE]" else json.dumps(event) for event in events))):
        replay = json.loads(reply.model_copy(update={"text": "", "calls": ()}).to_json()).get("replay")
        calls = [ToolCall(id=f"c{n}", name=call.name, arguments="{}") for n, call in enumerate(reply.calls)]
        turn = [AssistantMessage(clean(reply.text), calls, replay), *(ToolMessage(call.id, "ok") for call in calls)]
        assert attempt.wire.body(replace(REQUEST, messages=[*REQUEST.messages, *turn, UserMessage("Go on")]))


@pytest.mark.slow
@seeded
@given(st.data())
def test_stream_cut_anywhere_gives_an_error_or_the_whole_reply(attempt, data):
    whole = sse(*attempt.events)
    end = len(whole) - data.draw(st.integers(0, len(whole)))
    split = data.draw(st.integers(0, end))
    reply = attempt([whole[:split], whole[split:end]])
    assert reply or end < len(whole)
    if reply:
        assert (reply.text, [call.arguments for call in reply.calls]) == (SAY.text, [call.raw for call in SAY.calls])
