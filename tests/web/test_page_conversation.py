"""The conversation shows what is true, and stays usable as it grows."""

import re

import pytest
from playwright.async_api import expect

import dawam
from support.obedient import WAIT
from support.page import IN_BROWSER, PHONE, button, call, say, send
from support.provider import Call, Say, bash
from support.rig import until

pytestmark = IN_BROWSER


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
async def test_a_long_task_is_followed_and_summed_whole_and_its_start_is_one_press_away(rig, visit, screen):
    def script(seen):
        slept = sum(len(message.calls) for message in seen.messages)
        calls = [Call("Sleep", {"seconds": 0})] * (5 if slept >= 70 else 35)
        return Say(calls=calls) if slept < 100 else Say("All done")

    rig.provider.script = script
    page = await visit(**screen)
    await say(page, "Go")
    await until(lambda: rig.items("answer"), 60)
    await expect(page.get_by_text("All done").last).to_be_in_viewport()
    await expect(button(page, "Latest")).to_have_count(0)

    if screen:
        await button(page, "Timeline").click()
    timeline = page.get_by_role("complementary", name="Timeline")
    await expect(timeline).to_contain_text(re.compile(r"\d+ earlier calls"))
    sums = await timeline.locator(".facts, div.lane").all_text_contents()
    await button(page, "Start").click()
    await expect(page.locator(".input")).to_be_in_viewport()
    await expect(page.locator(".call")).to_have_count(100)
    if screen:
        await button(page, "Timeline").click()
    await expect(timeline.get_by_role("button")).to_have_count(100)
    await expect(timeline.locator(".facts, div.lane")).to_have_text(sums)


async def test_a_call_that_has_not_ended_is_named_when_it_is_no_longer_drawn(rig, visit):
    long, short = Call("Sleep", {"seconds": 600}), Call("Sleep", {"seconds": 0})
    rig.provider.script = [Say(calls=[long, *[short] * 31]), Say(calls=[short] * 31), Say("Waiting")]
    await send(rig, "Go")
    page = await visit()
    await button(page, "An earlier call has not ended: Sleep seconds: 600").click()
    await expect(page.locator(".head:focus")).to_contain_text("600")


async def test_a_wait_is_not_told_of_while_the_server_cannot_say_if_it_has_ended(rig, visit):
    client = await dawam.Client.connect(task_queue=f"{rig.queue}-unserved")
    await client.send(rig.session, "Go", settings=dawam.Settings(labels={"test": rig.session}))
    page = await visit()
    await expect(wait := page.get_by_text("Waiting for a worker")).to_be_visible()
    await page.context.set_offline(True)
    await expect(page.get_by_text("Reconnecting")).to_be_visible()
    await expect(wait).to_have_count(0)
    await page.context.set_offline(False)
    await expect(wait).to_be_visible()
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_rewind_says_what_it_does_keeps_restrictions_and_is_taken_back(rig, visit):
    page = await visit()
    await say(page, "say One")
    await expect(page.locator(".reply.is-answer")).to_have_count(1)
    await rig.client.ask(rig.session, "say Two", settings=dawam.Settings(approvals={"Bash": "ask"}))
    await button(page, "Fork from here").first.click()
    await page.get_by_label("Rewind this session").check()
    await expect(page.get_by_role("dialog")).to_contain_text("the agent forgets all that came after")
    await button(page, "Rewind").click()
    rows = page.locator(".input, .reply, .notice")
    await expect(rows).to_have_text(["say One", "One", re.compile("rewound to here")])
    await expect(button(page, "Continue")).to_have_count(0)

    await say(page, "bash true")
    await expect(page.locator(".call.is-held")).to_be_visible()
    await page.reload()
    await button(page, "Bring back 2 steps…").click()
    await button(page, "Bring back").click()
    await expect(rows).to_have_text(["say One", "One", "say Two", "Two", re.compile("brought back")])
    await say(page, "say Three")
    await expect(rows.last).to_have_text("Three")
    said = [text for text in rig.provider.requests[-1].user_texts if text.startswith(("say", "bash"))]
    assert said == ["say One", "say Two", "say Three"]


async def test_continue_is_offered_after_a_rewind_into_a_task_and_not_after_a_clear(rig, visit):
    rig.provider.script = lambda seen: Say("Done") if seen.turn else Say("First", [bash("true")])
    await send(rig, "Go")
    page = await visit()
    await expect(page.locator(".reply.is-answer")).to_be_visible()
    await button(page, "Fork from here").first.click()
    await page.get_by_label("Rewind this session").check()
    await button(page, "Rewind").click()
    await expect(page.locator(".call .took")).to_have_text("Outcome unknown")
    await button(page, "Continue").click()
    await expect(page.locator(".reply")).to_have_text(["First", "Done"])

    await rig.client.fork(rig.session, 1, settings=dawam.Settings(labels={"test": rig.session}))
    await expect(page.locator(".notice")).to_contain_text("The conversation begins anew")
    await expect(button(page, "Continue")).to_have_count(0)


async def test_interrupted_calls_read_cancelled(rig, visit):
    calls = [Call("Sleep", {"seconds": 600}), Call("refund", {"order": 1, "amount": 5}), bash(WAIT)]
    rig.provider.script = lambda seen: Say("Waiting") if seen.turn else Say(calls=calls)
    page = await visit()
    await say(page, "Go")
    await expect(page.locator(".call:is(.is-waiting, .is-held, .is-running)")).to_have_count(3)
    await button(page, "Interrupt").click()
    await expect(page.locator(".call .took")).to_have_text(["Cancelled"] * 3)


async def test_output_that_is_cut_says_so(rig, visit):
    await send(rig, call("Bash", command=f"seq 20; {WAIT}"))
    page = await visit()
    await expect(page.locator(".glimpse div")).to_have_text(["… earlier lines", "18", "19", "20"])
    await page.locator(".head").click()
    await expect(note := page.get_by_text("only its latest lines")).to_be_visible()
    (rig.workspace / "go").touch()
    await expect(page.locator(".output")).to_contain_text("1 2 3 4 5")
    await expect(note).to_have_count(0)
    await page.locator(".head").click()
    await expect(page.locator(".glimpse div").first).to_have_text(re.compile(r"… \d+ earlier lines"))


async def test_a_selection_stays_as_a_reply_streams_and_ends(rig, visit):
    reply = Say(pieces=["Alpha beta ", *["**and** more "] * 600, "\n\nA line." * 60], delay=0.2)
    rig.provider.script = [reply]
    page = await visit()
    await say(page, "Go")
    await page.locator(".reply[aria-busy] p").dblclick(position={"x": 10, "y": 10})
    reply.delay = 0
    await expect(page.locator(".reply.is-answer")).to_be_visible()
    assert await page.evaluate("getSelection().toString()") == "Alpha"
    await expect(page.locator(".reply p").first).to_be_in_viewport()
    await expect(page.locator(".reply strong")).to_have_count(600)
    await button(page, "Latest").click()
    await expect(page.locator(".reply p").last).to_be_in_viewport()


async def test_a_session_named_with_dots_is_opened_and_shows_its_title(rig, visit):
    await send(rig, "say Stored", "..")
    page = await visit("sessions/..")
    await say(page, "say Opened")
    await expect(page.locator(".reply").last).to_contain_text("Opened")
    await expect(page.locator("main h1 bdi")).to_have_text(["say Stored", ".."])


async def test_attached_text_is_folded_under_what_was_typed(rig, visit):
    parts = [{"type": "text", "text": "say Seen"}, {"type": "text", "text": "LIMIT = 100", "attached": True}]
    rig.provider.script = [Say("Seen")]
    signal = {"id": "one", "type": "external-input", "payload": parts, "settings": {"labels": {"test": rig.session}}}
    await rig.client.deliver(rig.session, signal)
    page = await visit()
    await expect(page.locator(".input > p")).to_have_text("say Seen")
    await expect(page.get_by_text("LIMIT = 100")).to_be_hidden()
    await page.get_by_text("With attached text").click()
    await expect(page.get_by_text("LIMIT = 100")).to_be_visible()
