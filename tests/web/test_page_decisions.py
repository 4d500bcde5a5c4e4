"""An approver sees what they decide, and is told what came of it."""

import json

import pytest
from playwright.async_api import expect

import dawam
from support.page import IN_BROWSER, PHONE, button, call, say, send
from support.provider import Call, Say
from support.rig import until

pytestmark = IN_BROWSER
REFUND = call("refund", order=1, amount=5)
QUESTION = call("AskUser", question="Which &#x202E;colour?")


async def delay_inputs(page):
    """The page's inputs stay in this list, for the test to let through."""
    routes = []
    await page.route("**/inputs", lambda route: routes.append(route))
    return routes


@pytest.mark.parametrize(
    ("place", "prompt"), [("", REFUND), ("inbox", call("Agent", task=REFUND))], ids=["own", "child"]
)
async def test_whoever_comes_second_is_told_who_decided_what(rig, visit, place, prompt):
    await send(rig, prompt)
    winner, loser = await visit("inbox", by="ann"), await visit(place or f"sessions/{rig.session}", by="bob", **PHONE)
    unnamed = await visit("inbox", grants={"deny"})
    routes = await delay_inputs(loser)
    for page in (unnamed, loser):
        await button(page, "Deny…").click()
    await button(loser, "Deny").click()
    await button(winner, "Approve").click()
    await expect(winner.get_by_label("Outcomes")).to_contain_text("You approved it")
    await expect(loser.locator(".request")).to_have_count(0)
    await routes[0].continue_()
    await expect(loser.get_by_role("alert")).to_contain_text("Your denial had no effect. It was approved by ann.")
    await expect(unnamed.get_by_role("alert")).to_contain_text("It was approved by someone else.")
    await button(loser, "Dismiss").click()
    await expect(loser.get_by_role("alert")).to_have_count(0)


async def test_whoever_answers_second_is_told_the_first_answer(rig, visit):
    await send(rig, call("Agent", task=QUESTION))
    page = await visit("inbox", grants=())
    await expect(page.get_by_label("Question")).to_contain_text("Which ⟨U+202E⟩colour?")
    routes = await delay_inputs(page)
    await page.get_by_label("Your answer").fill("Red")
    await button(page, "Answer").click()
    await rig.client.complete(rig.session, "call00001/call00001", "Teal")
    await (await until(lambda: routes))[0].continue_()
    await expect(page.get_by_role("alert")).to_contain_text("no effect. It was answered by someone else: Teal")


@pytest.mark.parametrize("arrives", [True, False])
async def test_an_approval_whose_reply_is_lost_is_confirmed_and_takes_effect_once(rig, visit, arrives):
    async def lose(route):
        if arrives:
            await route.fetch()
        await route.abort()

    await send(rig, REFUND)
    page = await visit("inbox")
    await page.route("**/inputs", lose)
    await button(page, "Approve").click()
    await expect(page.get_by_text("may have arrived")).to_be_visible()
    await page.unroute_all(behavior="wait")
    await expect(page.get_by_label("Outcomes")).to_contain_text("You approved it")
    assert [one.refusal for one in await rig.items("control")] == [None]


async def test_an_approval_is_not_said_to_have_failed_because_its_verdict_cannot_be_read(rig, visit):
    await send(rig, REFUND)
    page = await visit("inbox")
    await page.route("**/answers/*", lambda route: route.fulfill(status=429, json={"error": "slow down"}))
    await button(page, "Approve").click()
    await expect(page.get_by_text("may have arrived")).to_be_visible()
    await page.unroute_all(behavior="wait")
    await expect(page.get_by_label("Outcomes")).to_contain_text("You approved it")


async def test_a_slow_refusal_is_shown_and_frees_the_card(rig, visit):
    await send(rig, REFUND)
    page = await visit()
    await page.route("**/answers/*", lambda route: route.fulfill(json={"state": "pending", "text": ""}))
    await button(page, "Change…").click()
    await page.get_by_label("amount").fill("[]")
    await button(page, "Approve with changes").click()
    await expect(page.get_by_text("waits for a worker")).to_be_visible()
    await page.unroute_all(behavior="wait")
    await expect(page.get_by_role("alert")).to_contain_text("amount: ")
    await page.get_by_label("amount").fill("2")
    await button(page, "Approve with changes").click()
    await expect(page.locator(".call.is-done")).to_contain_text("paid 2.0 on 1")


async def test_fields_spell_out_hidden_characters_and_send_what_they_show(rig, visit):
    note = "a\u202eb\u200b\ufe0f\u00a0\u3164\U000e0041\x1b\r\n⟨U+0041⟩"
    spelt = "a⟨U+202E⟩b⟨U+200B⟩⟨U+FE0F⟩⟨U+00A0⟩⟨U+3164⟩⟨U+E0041⟩⟨U+001B⟩⟨U+000D⟩\n⟨U+27E8⟩U+0041⟩"
    await send(rig, call("refund", order=2**60 + 1, amount=5, note=note))
    page = await visit(**PHONE)
    await expect(page.locator(".request dd").last).to_have_text(spelt)
    await button(page, "Change…").click()
    await expect(field := page.get_by_label("note")).to_have_value(spelt)
    await field.press("Control+End")
    await page.keyboard.insert_text("\u2066")
    await page.keyboard.type("!")
    await expect(field).to_have_value(f"{spelt}⟨U+2066⟩!")
    await button(page, "Approve with changes").click()
    await expect(page.locator(".decision")).to_have_text("Approved by u-1 with a change to note")
    assert (await rig.items("control"))[0].control.arguments == {"note": f"{note}\u2066!"}

    await say(page, call("refund", order=2**60 + 1, amount=5, note="gone"))
    await button(page, "Change…").click()
    await button(page, "Remove note").click()
    await button(page, "Approve with changes").click()
    await expect(page.locator(".decision").last).to_have_text("Approved by u-1 without note")
    assert json.loads((await rig.items("call"))[-1].arguments) == {"order": 2**60 + 1, "amount": 5}


async def test_a_diff_marks_a_change_at_the_end_of_a_long_line_or_only_of_blanks(rig, visit):
    long = "x" * 400
    (rig.workspace / "a.txt").write_text(f"{long}1\n\tif a:\nb\nc\n")
    write = Call("Write", {"path": "a.txt", "content": f"{long}2\n    if a:\nb \nc\x1b[8m\rd\n"})
    rig.provider.script = lambda seen: Say("Done") if seen.turn else Say(calls=[write])
    settings = dawam.Settings(labels={"test": rig.session}, approvals={"Write": "ask"})
    await rig.client.send(rig.session, "Go", settings=settings)
    page = await visit(**PHONE)
    marks = ["1", "→", "2", "····", "·", "⟨U+001B⟩[8m⟨U+000D⟩d"]
    await expect(page.locator(".request mark")).to_have_text(marks)
    await button(page, "Approve").click()
    await expect(page.locator(".call mark")).to_have_text(marks)
