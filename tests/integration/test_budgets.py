"""Budgets and costs with a real server and provider: what the provider was sent is what counts."""

import json

import pytest

from dawam import Settings
from support.durable import expire
from support.provider import Call, Fail, Say
from support.rig import until

COST, USAGE = 0.09, (20_000, 2000)


@pytest.fixture(autouse=True)
def prices(rig):
    rig.setenv(DAWAM_PRICES=json.dumps({"chat:scripted": {"input": 3, "output": 15}}))


def never_done(seen):
    if seen.user_texts[0] == "Delegate" and not seen.turn:
        return Say(calls=[Call("Agent", {"task": f"Part {number}"}) for number in range(20)], usage=USAGE)
    return Say("On", [Call("Sleep", {"seconds": 0.01})], usage=USAGE, delay=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [3, 0.5])
async def test_twenty_subagents_pass_their_budget_by_two_requests_at_most(rig, budget):
    rig.provider.script = never_done
    async with await rig.worker(expose=["Agent", "Sleep"]):
        answer = await rig.client.wait(
            rig.session, await rig.client.send(rig.session, "Delegate", settings=Settings(max_cost=budget))
        )
        billed = len(rig.provider.requests) * COST
        assert answer.state == "limit" and budget <= billed <= budget + 2 * COST
        assert (await rig.client.status(rig.session)).usage.cost == pytest.approx(billed, rel=0.02)


@pytest.mark.slow
async def test_stream_that_breaks_off_is_counted_and_a_refused_request_is_not(rig):
    rig.provider.script = [Fail(503, "busy"), Say("Hel", cut=True), Say("Hello", usage=USAGE)]
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hi")
        assert (await rig.client.status(rig.session)).usage.cost == pytest.approx(2 * COST)


@pytest.mark.slow
async def test_streams_that_keep_breaking_off_end_at_the_budget(rig):
    rig.provider.script = lambda seen: Say("Hello", usage=USAGE, cut=bool(seen.turn))
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hi", settings=Settings(max_cost=0.4))
        answer = await rig.client.wait(rig.session, await rig.client.send(rig.session, "Again"))
    assert (answer.state, len(rig.provider.requests)) == ("limit", 5)


@pytest.mark.slow
async def test_deleted_run_gives_no_budget_back(rig):
    rig.provider.script = lambda seen: Say("Hello", usage=USAGE)
    async with await rig.worker():
        for _ in range(2):
            await rig.client.ask(rig.session, "Hi", settings=Settings(max_cost=0.15))
        await expire(rig)
        answer = await rig.client.wait(rig.session, await rig.client.send(rig.session, "Again"))
        assert (answer.state, len(rig.provider.requests)) == ("limit", 2)
        assert (await rig.client.status(rig.session)).usage.cost == pytest.approx(2 * COST)


async def test_find_has_the_exact_cost_of_a_session_that_waits(rig):
    rig.provider.script = [Say(calls=[Call("Sleep", {"seconds": 600})], usage=USAGE)]

    async def is_found_with_its_cost():
        return [one.usage.cost async for one in rig.client.find(labels={"of": rig.session})] == [pytest.approx(COST)]

    async with await rig.worker(expose=["Sleep"]):
        await rig.client.send(rig.session, "Wait", settings=Settings(labels={"of": rig.session}))
        assert await until(is_found_with_its_cost)
