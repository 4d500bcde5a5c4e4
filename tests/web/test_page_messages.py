"""A message goes to the session that was meant, and is drawn where the model saw it."""

from playwright.async_api import expect

from support.page import IN_BROWSER, PHONE, button, say, send
from support.provider import Say

pytestmark = IN_BROWSER


async def test_a_new_session_cannot_have_a_name_that_is_taken(rig, visit):
    await send(rig, "say Mine")
    await rig.client.send(f"{rig.session}-anothers", "say Theirs")
    page = await visit("new")
    await page.get_by_label("Message").fill("say Hello")
    for name, told in [(rig.session, "That name is taken. "), (f"{rig.session}-anothers", "That name is taken, or")]:
        await page.get_by_label("Name of the session").fill(name)
        await button(page, "Send").click()
        await expect(page.get_by_role("alert")).to_contain_text(told)
    await page.get_by_label("Name of the session").fill(f"{rig.session}-free")
    await button(page, "Send").click()
    await expect(page.locator(".input, .reply")).to_have_text(["say Hello", "Hello"])
    assert [one.text for one in await rig.items("input")] == ["say Mine"]


async def test_a_message_sent_during_a_reply_waits_below_it_and_a_fork_at_the_reply_lacks_it(rig, visit):
    obey = rig.provider.script
    long = Say(pieces=["A line.\n\n" * 60, *[""] * 600], delay=0.2)
    rig.provider.script = lambda seen: obey(seen) if seen.turn else long
    page = await visit(**PHONE)
    await say(page, "Go")
    await expect(page.locator(".reply[aria-busy]")).to_be_visible()
    await say(page, "say Meanwhile")
    await expect(waiting := page.locator(".reply[aria-busy] + .input")).to_contain_text("Waiting for its turn")
    await expect(waiting).to_be_in_viewport()
    long.delay = 0
    rows = page.locator(".input, .reply")
    await expect(rows).to_have_text(["Go", "A line. " * 60, "say Meanwhile", "Meanwhile"])

    await page.set_viewport_size({"width": 1400, "height": 900})
    await page.locator(".reply .fork").first.dispatch_event("click")
    await button(page, "Create fork").click()
    await expect(page.get_by_text("Forked from")).to_be_visible()
    await say(page, "Next")
    await expect(rows).to_have_text(["Go", "A line. " * 60, "Next", "Heard: Next"])
