"""A backtest that asks the recorded turns again."""

import asyncio
import itertools
import threading

import pytest

import dawam
from dawam import Settings
from support.hosts import bytes_under
from support.provider import Fail, Say
from support.rig import until
from support.shop import PAID, RENAMED, TOOLS, calls, clerk, refunding

SHOUT = Settings(system_prompt="SHOUT")


async def record(rig, sessions=1, turns=1, **options):
    ids = [f"{rig.session}-{number}" for number in range(sessions)]
    async with await rig.worker(tools=TOOLS, **options):
        for turn in range(turns):
            labelled = [Settings(labels={"customer": session}) for session in ids]
            await asyncio.gather(
                *(
                    rig.client.ask(one, f"{one} says {turn}", settings=settings)
                    for one, settings in zip(ids, labelled, strict=True)
                )
            )
    rig.provider.requests.clear()
    return ids


def backtest(rig, sessions, **options):
    return dawam.backtest(rig.client, sessions, **{"requests": True, "tools": TOOLS} | options)


def saved(rig):
    return [path for path in (rig.home / "store/backtests").rglob("*") if path.is_file()]


async def test_turns_are_asked_from_their_recorded_prefix_beside_a_baseline_and_the_cost_is_said_first(rig):
    async with await rig.worker(tools=TOOLS):
        await rig.client.ask(rig.session, refunding())
        await rig.client.ask(rig.session, "Thanks")
    recorded, log, plans = list(rig.provider.requests), await rig.items(), []
    rig.provider.requests.clear()

    def on_progress(report):
        if report.stage == "asking":
            plans.append((len(rig.provider.requests), report.requests, report.estimate.known_cost))

    changes = {"defaults": Settings(system_prompt="SHOUT", model="chat:other"), "tools": RENAMED}
    report = await backtest(rig, [rig.session], baseline=True, on_progress=on_progress, **changes)

    asked = {model: [seen for seen in rig.provider.requests if seen.model == model] for model in ("scripted", "other")}
    assert [seen.body for seen in asked["scripted"]] == [seen.body for seen in recorded]
    assert [seen.text for seen in asked["other"]] == [seen.text for seen in recorded]
    assert all(seen.system.startswith("SHOUT\n\n") and "cents" in str(seen.body["tools"]) for seen in asked["other"])
    assert [(one.turn, one.kind) for one in report.differences] == [(1, "invalid"), (2, "answer"), (3, "answer")]
    assert (report.differences[2].before, report.differences[2].after) == ("Heard: Thanks", "HEARD: THANKS")
    assert [report.recorded.cost, report.baseline.cost, report.changed.cost] == pytest.approx([0.33, 0.33, 0.66])
    assert (report.baseline.other_answers, report.changed.other_answers) == (0, 2)
    assert plans[0][:2] == (0, 6) and 0.7 < plans[0][2] < report.spent == pytest.approx(0.99)
    assert (PAID, await rig.items(), saved(rig)) == ([(7, 50)], log, [])


@pytest.mark.slow
async def test_sessions_own_prompt_outlasts_new_defaults_but_not_the_backtests_settings(rig):
    async with await rig.worker(tools=TOOLS):
        await rig.client.ask(rig.session, "Hi", settings=Settings(system_prompt="Mine"))
    report = await backtest(rig, [rig.session], defaults=SHOUT)
    assert report.passed and report.kept == {"system_prompt": 1}
    assert (await backtest(rig, [rig.session], settings=SHOUT)).counts == {"answer": 1}

    command = ["backtest", rig.session, "--tools", "support.shop:TOOLS", "--requests", "--system-prompt", "SHOUT"]
    pasted, overriding = await rig.dawam(*command), await rig.dawam(*command, "--override")
    assert (pasted.code, overriding.code) == (0, 1)
    assert "--override replaces it" in pasted.err and "--override" not in overriding.err


@pytest.mark.slow
async def test_flag_replaces_the_same_flag_of_run(rig):
    async with rig.own_server():
        assert (await rig.dawam("run", "--session", rig.session, "--system-prompt", "Mine", "Hi")).code == 0
        for prompt, code in (("Mine", 0), ("SHOUT", 1)):
            assert (await rig.dawam("backtest", rig.session, "--requests", "--system-prompt", prompt)).code == code


@pytest.mark.slow
async def test_new_default_model_is_asked_after_a_rejected_choice_and_not_for_an_agent_file_with_its_own(rig):
    (agents := rig.workspace / ".claude/agents").mkdir(parents=True)
    for name, model in (("cheap", "model: other\n"), ("plain", "")):
        (agents / f"{name}.md").write_text(f"---\nname: {name}\ndescription: Helps\n{model}---\nBe {name}.")
    rig.setenv(DAWAM_AGENT_MODELS="chat:other")
    async with await rig.worker(expose=["Agent"]):
        await rig.client.ask(rig.session, "Hi")
        with pytest.raises(dawam.UsageError):
            await rig.client.ask(rig.session, "Hi", settings=Settings(model="nosuch:x"))
        for name in ("cheap", "plain"):
            await rig.client.ask(rig.session, calls(("Agent", {"agent": name, "task": name})))
    options = {"tools": [], "expose": ["Agent"]}
    assert (await backtest(rig, [rig.session], **options)).changes == {}
    rig.provider.requests.clear()
    await backtest(rig, [rig.session], defaults=Settings(model="chat:new"), **options)
    assert [seen.user_texts for seen in rig.provider.requests if seen.model != "new"] == [["cheap"]]


@pytest.mark.slow
async def test_damaged_saved_reply_is_asked_again_and_holds_up_no_erasure(rig):
    sessions = await record(rig, turns=2)

    async def leave_damaged():
        assert (await backtest(rig, sessions, budget=0.2)).stopped == "budget"
        for path in saved(rig):
            path.write_bytes(path.read_bytes()[:20])

    await leave_damaged()
    assert (await backtest(rig, sessions)).passed
    await leave_damaged()
    assert (await rig.client.erase(labels={"customer": "nobody"})).is_complete and saved(rig) == []


@pytest.mark.slow
async def test_judge_decides_which_replies_mean_the_same_and_a_varying_model_shows_in_the_baseline(rig):
    sessions, numbers = await record(rig), itertools.count()

    async def same(before, after):
        return before.text.lower() == after.text.lower()

    assert (await backtest(rig, sessions, defaults=SHOUT, same=same)).passed
    rig.provider.script = lambda seen: Say(f"Take {next(numbers)}")
    report = await backtest(rig, sessions, defaults=SHOUT, same=same, baseline=True)
    assert report.differences[0].baseline.startswith("Take") and "where the baseline differs too" in str(report)
    with pytest.raises(TypeError, match="same must return True or False"):
        await backtest(rig, sessions, same=lambda *_: "no")


@pytest.mark.slow
async def test_one_request_warms_the_cache_and_then_sessions_go_side_by_side_in_order_through_429s(rig):
    sessions = await record(rig, sessions=4, turns=3)
    together, numbers, answered = threading.Barrier(3, timeout=20), itertools.count(), []

    def limited(seen):
        number = next(numbers)
        if number in (0, 6, 7):
            return Fail(429, "slow down", headers={"retry-after": "0.3"})
        if number in (2, 3, 4):
            together.wait()
        answered.append(seen.user_texts[-1])
        return clerk(seen)

    rig.provider.script = limited
    assert (await backtest(rig, sessions)).passed
    first, retry = rig.provider.requests[:2]
    assert first.body == retry.body and retry.time - first.time >= 0.3
    assert sorted(answered, key=lambda text: text.split()[0]) == [
        f"{one} says {n}" for one in sessions for n in range(3)
    ]


@pytest.mark.slow
async def test_budget_is_kept_though_replies_grow_and_a_higher_one_goes_on_without_paying_again(rig):
    sessions = await record(rig, sessions=4, turns=3)
    rig.provider.script = lambda seen: Say("Long", usage=(100, 200))
    report = await backtest(rig, sessions, budget=1.1)
    assert (report.stopped, len(rig.provider.requests), report.passed) == ("budget", 3, False)
    assert report.spent == pytest.approx(0.9)
    assert (await backtest(rig, sessions, budget=1.1)).stopped == "budget" and len(rig.provider.requests) == 3

    report = await backtest(rig, sessions, budget=5, defaults=Settings(retry_for=600), policy={"lookup": "ask"})
    assert (report.saved, report.compared, len(rig.provider.requests), saved(rig)) == (3, 12, 12, [])
    with pytest.raises(dawam.UsageError, match="the price of chat:free is unknown"):
        await backtest(rig, sessions, budget=5, settings=Settings(model="chat:free"))


@pytest.mark.slow
async def test_command_that_is_killed_pays_again_only_for_what_was_in_flight(rig):
    sessions = await record(rig, sessions=3, turns=3)
    rig.provider.script = lambda seen: Say(stall=True) if seen.turn == 2 else clerk(seen)
    command = ["backtest", *sessions, "--tools", "support.shop:TOOLS", "--requests", "--system-prompt", "SHOUT"]
    process = rig.spawn(*command, "--budget", 5)
    await until(lambda: len(rig.provider.requests) == 9)
    assert "9 requests will use about" in process.err
    process.kill()

    rig.provider.script = clerk
    again = await rig.dawam(*command, "--budget", 5)
    assert [seen.turn for seen in rig.provider.requests[9:]] == [2, 2, 2]
    assert again.code == 1 and again.out.startswith("Turns with another answer: 9\n")
    assert (await rig.dawam(*command[:-2], "--budget", 0.01)).code == 3


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True])
async def test_erasure_deletes_the_replies_of_an_unfinished_backtest(rig, exported):
    sources = ann, bob = await record(rig, sessions=2, turns=2)
    if exported:
        sources = [rig.folder / f"{one}.zip" for one in (ann, bob)]
        for session, path in zip((ann, bob), sources, strict=True):
            await rig.client.export(session, path)
            await rig.client.erase(labels={"customer": session})
    rig.provider.script = lambda seen: Fail(401, "no key") if seen.turn else clerk(seen)
    assert len((await backtest(rig, sources)).problems) == 2
    assert all(f"Heard: {one}".encode() in bytes_under(rig.home / "store/backtests") for one in (ann, bob))

    await rig.client.erase(labels={"customer": ann})
    left = bytes_under(rig.home / "store")
    assert f"Heard: {ann}".encode() not in left and f"Heard: {bob}".encode() in left


@pytest.mark.slow
async def test_session_that_is_erased_during_a_request_leaves_nothing_and_is_asked_no_further(rig):
    (session,), erased = await record(rig, turns=2), threading.Event()
    rig.provider.script = lambda seen: erased.wait(60) and clerk(seen)
    running = asyncio.create_task(backtest(rig, [session]))
    await until(lambda: rig.provider.requests)
    await rig.client.erase(labels={"customer": session})
    erased.set()
    assert (await running).problems == [f"{session}: it was removed while the backtest ran"]
    assert (len(rig.provider.requests), saved(rig)) == (1, [])


@pytest.mark.slow
async def test_tenants_key_comes_from_around_request_and_is_in_no_report(rig):
    class Keys(dawam.Hooks):
        key, asked = rig.provider.key, []

        async def around_request(self, request, send, session):
            self.asked.append(session.backtest)
            return await send(api_key=self.key)

    rig.setenv(DAWAM_CHAT_API_KEY="the-workers-own")
    hooks = Keys()
    sessions = await record(rig, hooks=hooks)
    assert (await backtest(rig, sessions, hooks=hooks)).passed and hooks.asked == [False, True]
    assert "it has the hook around_request" in (await backtest(rig, sessions)).problems[0]
    hooks.key, rig.refusals_expected = "a-tenants-wrong-key", True
    report = await backtest(rig, sessions, hooks=hooks)
    assert "401" in report.problems[0] and hooks.key not in str(report)
    assert hooks.key.encode() not in bytes_under(rig.home / "store")


@pytest.mark.slow
async def test_refused_request_is_a_difference_and_a_provider_that_is_down_ends_the_run(rig):
    sessions = await record(rig, sessions=20)
    rig.provider.script = lambda seen: Fail(400, "tools.0.parameters: not a valid schema")
    assert (await backtest(rig, sessions[:2])).counts == {"refused": 2}
    rig.provider.script = lambda seen: Fail(503, "overloaded")
    report = await backtest(rig, sessions, defaults=Settings(retry_for=0), max_requests=2)
    assert report.stopped == "provider" and len(report.problems) < 13
