"""Sessions against the three protocols: prefixes, failures, usage, budgets and extraction."""

import json
import re
import time
from itertools import pairwise

import pytest
from pydantic import BaseModel

from dawam import DawamError, ProviderError, Reply, Settings, ToolCall, Usage, UsageError
from support.hosts import gated, results, run_id
from support.provider import Call, Fail, Say, bash
from support.rig import until

MODELS = {"chat": "chat:scripted", "responses": "openai:gpt-5", "messages": "anthropic:claude-sonnet-4-5"}
AT_ONCE = {"retry-after-ms": "1"}


def prompt_of(seen):
    """Each part as it was written, less Anthropic's cache marker, which moves to the end of every request."""
    body, conversation = dict(seen.body), "input" if seen.protocol == "responses" else "messages"
    parts = body.pop(conversation)
    return [json.dumps(part).replace(', "cache_control": {"type": "ephemeral"}', "") for part in (body, *parts)]


@pytest.mark.slow
async def test_one_session_moves_through_all_protocols_across_restarts_and_rollovers(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)

    def script(seen):
        if seen.new[-1].text != "Go":
            return Say("Done" if f"{seen.protocol}-done" in seen.text else "Waiting", reasoning=True)
        slow, fast = gated(seen.protocol).arguments, {"command": "echo fast"}
        calls = [Call("Bash", slow, id="call_0"), Call("Bash", fast, id="call_0"), Call("Bash", "{", id="")]
        return Say("Looking", [*calls, Call("Bash", fast, id="functions.Bash:0 é")], reasoning=True)

    rig.provider.script = script
    runs = set()
    for protocol, model in MODELS.items():
        async with await rig.worker():
            sent = await rig.client.send(rig.session, "Go", settings=Settings(model=model))
            runs.add(await run_id(rig))
            await until(lambda: rig.provider.requests and rig.provider.requests[-1].new[0].role == "tool")
        async with await rig.worker():
            (rig.workspace / f"{protocol}.go").touch()
            assert (await rig.client.wait(rig.session, sent)).text == "Done"
            await rig.client.ask(rig.session, "Thanks")
        assert (rig.workspace / f"{protocol}.ran").read_text() == "x\n"
        requests = [seen for seen in rig.provider.requests if seen.protocol == protocol]
        assert not any(message.reasoning for message in requests[0].messages)
        own = [message for message in requests[-1].messages if message.role == "assistant"][requests[0].turn :]
        assert len(own) >= 3 and all(message.reasoning for message in own)
        assert any(f"{protocol}-done" in text for text in requests[-1].user_texts)
        for before, after in pairwise(map(prompt_of, requests)):
            assert after[: len(before)] == before
    assert len(runs) == 3
    assert [bool(result.is_error) for result in await results(rig)] == [False, False, True, False] * 3


@pytest.mark.slow
async def test_call_under_the_providers_id_is_cancelled_by_the_id_that_its_placeholder_gives(rig):
    def script(seen):
        if not seen.turn:
            return Say(calls=[Call("Bash", gated("slow").arguments, id="functions.Bash:0"), Call("Missing", id="")])
        ours = re.search(r"call\d+", seen.results["functions.Bash:0"])[0]
        if seen.turn == 1:
            return Say(calls=[Call("Cancel", {"call_id": ours}, id="functions.Cancel:1")])
        return Say("<think>Has it?</think>" + ("Ended" if f"Bash call {ours}]" in seen.text else "Waiting"))

    rig.provider.script = script
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "Go")).text == "Ended"
    assert list(rig.provider.requests[-1].results) == ["functions.Bash:0", "call00002", "functions.Cancel:1"]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS.values())
async def test_broken_replies_are_retried_and_none_of_their_calls_runs(rig, model):
    half = [bash("touch ran")]
    rig.provider.script = [
        Say("Hel", half, reasoning=True, error=Fail(529, "Overloaded")),
        Fail(503, "down", headers=AT_ONCE),
        Say("Cut", half, finish="length"),
        Say("Hello"),
    ]
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "Hi", settings=Settings(model=model))).text == "Hello"
    assert [item.text for item in await rig.items("response")] == ["Cut", "Hello"]
    assert "output limit" in rig.provider.requests[-1].new[0].text
    assert not (rig.workspace / "ran").exists()


@pytest.mark.slow
async def test_retries_are_bounded_and_the_session_goes_on(rig, caplog):
    rig.provider.script = lambda _: Fail(500, "it broke")
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Hi", settings=Settings(retry_for=1))
        assert answer.state == "failed" and "it broke" in answer.text and "--retry-for" in answer.text
        assert 2 <= len(rig.provider.requests) <= 3
        assert "it broke (HTTP 500). Retrying in" in caplog.text and "Traceback" not in caplog.text
        rig.provider.script = [Say("Back")]
        assert (await rig.client.resume(rig.session)).text == "Back"


@pytest.mark.slow
async def test_hopeless_errors_fail_after_one_request_and_the_session_goes_on(rig):
    failures = [
        Fail(401, "Incorrect API key"),
        Fail(404, "The model does not exist"),
        Fail(429, "You exceeded your current quota", code="insufficient_quota"),
        Fail(429, "monthly usage limit", headers={"retry-after": "1382400"}),
    ]
    rig.provider.script = [*failures, Say("Back")]
    async with await rig.worker():
        for count, failure in enumerate(failures, 1):
            answer = await rig.client.ask(rig.session, "Hi")
            assert answer.state == "failed" and failure.message in answer.text
            assert len(rig.provider.requests) == count
        assert (await rig.client.ask(rig.session, "Now?")).text == "Back"


async def test_stalled_stream_is_a_failure_and_not_an_empty_answer(rig):
    rig.setenv(DAWAM_STALL_TIMEOUT=0.3)
    rig.provider.script = [Say("Hel", stall=True)]
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Hi", settings=Settings(retry_for=0))
    assert answer.state == "failed" and "stalled" in answer.text


@pytest.mark.slow
async def test_usage_and_cost_add_up_until_a_price_is_unknown(rig):
    usage = {"input_tokens": 10_000, "output_tokens": 1000, "cache_read_tokens": 6000, "cache_write_tokens": 2000}
    rig.provider.script = lambda _: Say("Hi", usage=usage)
    each = (2000 * 3 + 6000 * 0.3 + 2000 * 3.75 + 1000 * 15) / 1e6
    async with await rig.worker(defaults=Settings(model=MODELS["messages"])):
        for _ in range(2):
            await rig.client.ask(rig.session, "Hi")
        priced = (await rig.client.status(rig.session)).usage
        await rig.client.ask(rig.session, "Hi", settings=Settings(model="chat:scripted"))
    assert priced.cost == pytest.approx(2 * each)
    assert [item.cost for item in await rig.items("response")] == [pytest.approx(each), pytest.approx(each), None]
    total = (await rig.client.status(rig.session)).usage
    assert dict(total) == {name: count * 3 for name, count in usage.items()} | {"turns": 3, "cost": None}


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "value"), [("max_tokens", 15_000), ("max_cost", 0.05)])
async def test_budget_stops_the_session_until_it_is_raised(rig, budget, value):
    rig.provider.script = lambda _: Say(calls=[Call("Missing")], usage=(10_000, 100))
    async with await rig.worker(defaults=Settings(model=MODELS["messages"])):
        answer = await rig.client.ask(rig.session, "Loop", settings=Settings(**{budget: value}))
        assert answer.state == "limit" and budget in answer.text
        assert (await rig.client.ask(rig.session, "More")).state == "limit"
        assert len(rig.provider.requests) == 2
        rig.provider.script = [Say("Done")]
        await rig.client.configure(rig.session, Settings(**{budget: value * 10}))
        assert (await rig.client.resume(rig.session)).text == "Done"


@pytest.mark.slow
async def test_time_budget_ends_the_request_in_flight(rig):
    rig.provider.script = [Say(stall=True)]
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Hi", settings=Settings(max_seconds=1.5))
        assert answer.state == "limit" and "max_seconds" in answer.text
        await until(rig.provider.requests[0].closed.is_set, 5)


async def test_cost_budget_on_an_unpriced_model_is_refused(rig):
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Hi", settings=Settings(max_cost=1))
    assert answer.state == "failed" and "price of chat:scripted is unknown" in answer.text
    assert rig.provider.requests == []


@pytest.mark.slow
async def test_applications_own_prices_count_in_summaries_and_budgets_and_come_before_the_tables(rig):
    usage = {"input_tokens": 10_000, "output_tokens": 1000, "cache_read_tokens": 6000, "cache_write_tokens": 2000}
    rig.provider.script = lambda _: Say("Hi", usage=usage)
    rig.setenv(DAWAM_PRICES='{"chat:scripted": {"input": 2, "output": 10, "cache_read": 0.5}}')
    each = (4000 * 2 + 6000 * 0.5 + 1000 * 10) / 1e6
    async with await rig.worker(prices={MODELS["messages"]: {"input": 0, "output": 0}}):
        await rig.client.ask(rig.session, "Hi", overrides=Settings(model=MODELS["messages"]))
        settings = Settings(max_cost=each / 2, labels={"test": rig.session})
        states = [(await rig.client.ask(rig.session, "Hi", settings=settings)).state for _ in range(2)]
    assert states == ["answered", "limit"]
    assert [item.cost for item in await rig.items("response")] == [0, pytest.approx(each)]

    async def costs():
        return [one.usage.cost async for one in rig.client.find(labels={"test": rig.session}) if one.usage.cost]

    assert await until(costs) == [pytest.approx(each)]


@pytest.mark.parametrize(
    ("prices", "why"),
    [
        ("chat:x=1", "it is not JSON"),
        ('{"x": {"input": 1, "output": 1}}', "the model 'x' must be PROVIDER:NAME"),
        ('{"chat:x": {"input": 1}}', "chat:x.output: Field required"),
        ('{"chat:x": {"input": -1, "output": NaN}}', "chat:x.input: .* 0; chat:x.output: .* finite"),
    ],
)
async def test_wrong_prices_are_refused_by_name(rig, prices, why):
    with pytest.raises(UsageError, match=f"^prices: {why}"):
        await rig.worker(prices=prices)
    rig.setenv(DAWAM_PRICES=prices)
    with pytest.raises(UsageError, match=f"^DAWAM_PRICES: {why}"):
        await rig.connect()


class Invoice(BaseModel):
    number: int
    customer: str


@pytest.mark.slow
async def test_extraction_costs_one_request_and_corrections_are_bounded(rig):
    good, bad = Say('<think>\n\n</think>\n\n{"number": 7, "customer": "Acme"}'), Say('{"number": "seven"}')
    rig.provider.script = [good, bad, good, bad, bad, bad]
    async with await rig.worker():
        for _ in range(2):
            assert await rig.client.extract("No. 7", Invoice, session=rig.session) == Invoice(number=7, customer="Acme")
        assert [seen.tools for seen in rig.provider.requests] == [[]]
        assert (await rig.client.extract("No. 7", Invoice)).number == 7
        assert "number: Input should be a valid integer" in rig.provider.requests[-1].new[-1].text
        with pytest.raises(DawamError, match="the answer is not a valid Invoice"):
            await rig.client.extract("No. 7", Invoice)
    assert len(rig.provider.requests) == 6


@pytest.mark.slow
async def test_applications_own_adapter_gets_retries_tools_and_its_replay(rig):
    requests, times = [], []

    class Adapter:
        async def complete(self, request, on_text):
            requests.append(request)
            times.append(time.monotonic())
            if len(requests) == 1:
                raise ProviderError("busy", "transient", retry_after=0.2)
            if request.messages[-1].text == "Break":
                raise KeyError("oops")
            if len(requests) == 2:
                return Reply(calls=(ToolCall(name="Bash", arguments='{"command": "echo hi"}'),), replay={"mine": 1})
            return Reply(text=f"{request.model}\0\ud800", usage=Usage(input_tokens=5, output_tokens=1))

    async with await rig.worker(adapters={"own": Adapter()}, defaults=Settings(model="own:small:v2")):
        assert (await rig.client.ask(rig.session, "Hi")).text.startswith("small:v2")
        broken = await rig.client.ask(rig.session, "Break")
        with pytest.raises(UsageError, match="openrouter, own"):
            await rig.client.configure(rig.session, Settings(model="other:small"))
    assert times[1] - times[0] >= 0.2
    assert requests[2].messages[1].replay == {"mine": 1}
    assert (await results(rig))[0].text == "hi\n[exit code 0]"
    assert (broken.state, broken.text) == ("failed", "the adapter raised KeyError. The worker's log has the rest")
