"""An approver decides from the card alone, and loses nothing by going to look."""

import pytest
from playwright.async_api import expect

import dawam
from support.page import IN_BROWSER, PHONE, button, call, send
from support.provider import Call, Say
from support.rig import until

pytestmark = IN_BROWSER
REFUND = Call("refund", {"order": 7, "amount": 500, "note": "late"})
QUESTION = Call("AskUser", {"question": "Which card?"})


async def hold(rig, *calls, session=None):
    rig.provider.script = lambda seen: Say("Done") if seen.turn else Say(calls=calls)
    await send(rig, "Go", session)
    await until(lambda: rig.items("call", session))


async def test_a_card_says_who_asked_what_and_what_the_agent_said_on_a_phone(rig, visit):
    replies = [Say("Old news"), Say("Shall I refund it?"), Say("I will refund **all** of it.", [REFUND, QUESTION])]
    rig.provider.script = lambda seen: replies[seen.turn]
    labels = {"test": rig.session, "customer": "ann.with.a.long.name@" + "sub." * 15 + "example.com"}
    await rig.client.ask(rig.session, "My parcel is <b>lost</b>", settings=dawam.Settings(labels=labels))
    await rig.client.ask(rig.session, "It was order 7")
    await rig.client.send(rig.session, "Yes, <i>please</i>\u202e")
    page = await visit("inbox", **PHONE)
    await expect(page.get_by_label("Question")).to_be_visible()
    await expect(page.locator(".group > header h2")).to_have_text("My parcel is <b>lost</b>")
    said = ["Agent", "Shall I refund it?", "User", "Yes, <i>please</i>⟨U+202E⟩", "Agent", "I will refund all of it."]
    await expect(page.locator(".request .said > *")).to_have_text(said)
    shown = page.locator(".group .labels span")
    assert set(await shown.all_text_contents()) == {rig.session, *map("=".join, labels.items())}
    is_whole = "all => all.every(one => one.scrollWidth <= one.clientWidth && one.getBoundingClientRect().right <= 360)"
    assert await shown.evaluate_all(is_whole)


async def test_a_card_tells_what_was_typed_from_what_was_attached(rig, visit):
    rig.provider.script = [Say(calls=[REFUND])]
    parts = [{"type": "text", "text": "A skill", "attached": True}, {"type": "text", "text": "Go"}]
    signal = {"id": "one", "type": "external-input", "payload": parts, "settings": {"labels": {"test": rig.session}}}
    await rig.client.deliver(rig.session, signal)
    page = await visit("inbox")
    await expect(page.locator(".said > *")).to_have_text(["User", "Go", "With attached text", "A skill Go"])


async def test_a_subagents_card_has_its_task(rig, visit):
    await send(rig, prompt := call("Agent", task=(task := call("refund", order=1, amount=5))))
    page = await visit("inbox")
    await expect(page.locator(".said > *")).to_have_text(["User", prompt, "Subagent's task", task])


async def test_drafts_outlast_going_to_look_and_a_reload_and_go_once_they_are_taken(rig, visit):
    await hold(rig, REFUND, QUESTION)
    page = await visit("inbox")
    await button(page, "Change…").click()
    drafts = {"amount": "12.5", "Reason": "Only the postage", "Your answer": "The blue one"}
    for label, text in drafts.items():
        await page.get_by_label(label).fill(text)
    await button(page, "Remove note").click()
    await page.locator(".group").get_by_role("link", name="Go").click()
    await expect(page.get_by_label("Message")).to_be_visible()
    await expect(page.get_by_label("amount")).to_have_value("12.5")
    await page.go_back()
    await page.reload()
    for label, text in drafts.items():
        await expect(page.get_by_label(label)).to_have_value(text)

    await button(page, "Approve with changes").click()
    await expect(page.locator(".request")).to_have_count(1)
    await button(page, "Answer").click()
    await expect(page.get_by_text("Nothing needs you")).to_be_visible()
    approval, answer = (item.control for item in await rig.items("control"))
    assert (approval.arguments, approval.reason) == ({"order": 7, "amount": 12.5}, "Only the postage")
    assert answer.text == "The blue one"
    await page.wait_for_function("() => !/postage|blue/.test(JSON.stringify(sessionStorage))")


@pytest.mark.parametrize("place", ["inbox", "session"])
async def test_the_keyboard_keeps_its_place_and_a_blank_is_no_answer(rig, visit, place):
    await hold(rig, REFUND, QUESTION)
    page = await visit("inbox" if place == "inbox" else f"sessions/{rig.session}")
    await button(page, "Deny…").press("Enter")
    await expect(page.get_by_label("Reason")).to_be_focused()
    await page.keyboard.type("No\n")
    await expect(page.get_by_label("Question")).to_be_focused()
    await page.keyboard.press("Tab")
    await expect(page.get_by_label("Your answer")).to_be_focused()
    await page.keyboard.type("  \n")
    await expect(page.get_by_role("alert")).to_have_text("Write an answer first.")
    await page.keyboard.type("Blue")
    await expect(page.get_by_role("alert")).to_have_count(0)
    await page.keyboard.press("Enter")
    await expect(page.locator("h1") if place == "inbox" else page.get_by_label("Message")).to_be_focused()
    assert [item.control.action for item in await rig.items("control")] == ["deny", "result"]


async def test_a_refused_change_gives_the_focus_back_to_its_field(rig, visit):
    await hold(rig, REFUND)
    page = await visit("inbox")
    await button(page, "Change…").click()
    await page.get_by_label("amount").fill("[]")
    await expect(button(page, "Approve with changes")).to_be_enabled()  # Until then, Enter does nothing.
    await page.get_by_label("Reason").press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("amount: ")
    await expect(page.get_by_label("Reason")).to_be_focused()


async def test_a_long_inbox_shows_the_oldest_and_comes_back_to_the_session_that_was_looked_at(rig, visit):
    for number in range(21):
        await hold(rig, REFUND, session=f"{rig.session}-{number}")
    page = await visit("inbox")
    await expect(page).to_have_title("(21) Dawam")
    await expect(page.locator(".request")).to_have_count(20)
    await button(page, "Show more (1 left)").click()
    await expect(last := page.locator(".group", has_text=f"{rig.session}-20")).to_be_attached()
    await last.get_by_role("link", name="Go").click()
    await expect(page.get_by_label("Message")).to_be_visible()
    await page.go_back()
    await expect(page.locator(".request")).to_have_count(21)
    await expect(last.locator(".request")).to_be_in_viewport()
