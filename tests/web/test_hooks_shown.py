"""What the page and a customer's requests show of the decisions of hooks."""

import pytest
from playwright.async_api import expect

from support.page import IN_BROWSER, button, say
from support.strict_hooks import REFUSED, Strict

pytestmark = IN_BROWSER


@pytest.fixture
def hooks():
    return Strict()


async def test_the_page_gives_each_reason_and_refused_text_stays_in_its_writers_box(rig, visit, caller):
    page = await visit("new", grants={"approve", "deny"})
    await page.get_by_label("Message").fill(f"{REFUSED} please")
    await button(page, "Send").click()
    await expect(page.locator(".notice.is-error")).to_have_text("A message was refused: No fruit here")
    await expect(page.get_by_label("Message")).to_have_value(f"{REFUSED} please")

    await say(page, "bash echo banned")
    await expect(page.locator(".call.is-failed")).to_contain_text("Not run: Not on a Sunday")
    await expect(page.locator(".reply.is-answer")).to_have_count(1)
    await say(page, "bash echo risky")
    await expect(card := page.locator(".request")).to_contain_text("Held because: It is over ⟨U+202E⟩100 euros")
    await button(card, "Deny…").click()
    await card.get_by_label("Reason").fill(REFUSED)
    await button(card, "Deny").click()
    await expect(card.get_by_role("alert")).to_contain_text("No fruit here")
    await card.get_by_label("Reason").fill("Too dear")
    await button(card, "Deny").click()
    await expect(page.locator(".reply.is-answer")).to_have_count(2)
    await say(page, "overdrawn")
    await expect(page.locator(".notice.is-error").last).to_have_text("The month's budget is spent")

    session = page.url.rpartition("/")[2]
    assert REFUSED not in session + str(await caller(sessions=True, grants={"details"}).log(session))
