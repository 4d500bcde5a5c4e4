"""An operator finds sessions in the page's list, and signs in and out."""

import pytest
from playwright.async_api import expect

from dawam.client.reading import finding
from support.page import IN_BROWSER, PHONE, button, say, send
from support.rig import until
from support.tickets import PRICES, open_tickets

pytestmark = IN_BROWSER
TOKEN = "made-up-for-this-test"


@pytest.fixture
def rig(rig):
    rig.setenv(DAWAM_PRICES=PRICES)
    return rig


async def test_sessions_are_found_by_an_exact_label_a_failure_a_word_or_an_order(rig, visit, monkeypatch):
    async def shows(*names):
        await expect(page.locator("[aria-busy=false] .id")).to_have_text([f"{rig.session}-{name}" for name in names])

    await open_tickets(rig)
    page = await visit("", **PHONE)
    search = page.get_by_label("Search sessions")
    await shows("newest", "broken", "dear", "revived")
    await expect(page.locator(".row .name").last).to_have_text("say Where is <b>my</b> parcel?")
    await expect(page.locator(".row .state")).to_have_text(["Idle", "Failed", "Idle", "Idle"])
    await search.fill("tenant=t1")
    await shows("broken", "revived")
    await page.get_by_label("Order").select_option("Latest active")
    await shows("revived", "broken")
    await page.get_by_label("State").select_option("Failed")
    await page.reload()
    await shows("broken")
    await rig.client.ask(f"{rig.session}-broken", "say Again")
    await expect(page.get_by_text("No session matches")).to_be_visible()

    await page.get_by_label("State").select_option("All")
    await search.fill("PARCEL tenant=")
    await shows("revived")
    await page.get_by_label("Order").select_option("Costliest")
    await search.fill('tenant="t10"')
    await shows("dear", "newest")
    await expect(cut := page.get_by_text("were sorted")).to_have_count(0)
    monkeypatch.setattr(finding, "MAX_SORTED", 3)
    await search.fill("")
    await expect(cut).to_be_visible()
    await page.get_by_role("link", name="think about the accounts").click()
    await expect(page).to_have_title("think about the accounts · Dawam")


async def test_a_search_finds_a_session_that_the_list_has_not_loaded(rig, visit):
    await send(rig, "say The oldest")
    await until(lambda: rig.items("answer"))
    for number in range(50):
        await send(rig, "say Hi", f"{rig.session}-{number}")
    page = await visit("")
    await expect(more := button(page, "List more")).to_be_visible()
    await expect(page.locator(".row .name", has_text="say Hi")).to_have_count(50)
    await page.get_by_label("Search sessions").fill("oldest")
    await expect(page.locator(".row .name")).to_have_text(["say The oldest"])
    await page.get_by_label("Search sessions").fill("")
    await more.click()
    await expect(page.locator(".row")).to_have_count(51)


async def test_rows_of_another_search_go_when_this_one_fails_and_an_outage_leaves_no_message(rig, visit):
    await send(rig, "say Hi")
    page = await visit("inbox", grants=())
    await expect(rows := page.locator(".row")).to_have_count(1)
    await page.get_by_label("Search sessions").fill("risk=high")
    await expect(page.get_by_role("alert")).to_contain_text("may not use labels")
    await expect(rows).to_have_count(0)
    await page.get_by_label("Search sessions").fill("")
    await expect(rows).to_have_count(1)
    await page.context.set_offline(True)
    await expect(page.get_by_role("alert")).to_contain_text(["cannot be reached"] * 2)
    await page.context.set_offline(False)
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_wrong_token_signs_no_tab_out_and_signing_out_leaves_nothing_in_any(rig, tab):
    server = rig.spawn("serve", "--port", 0, "--task-queue", rig.queue, env={"DAWAM_SERVE_TOKEN": TOKEN})
    url, page = await until(lambda: server.out.strip()), await tab()
    await page.goto(f"{url}#token=old&session={rig.session}")
    await expect(page.get_by_role("alert")).to_contain_text("not accepted")
    await expect(field := page.get_by_label("Token")).to_be_focused()
    async with page.expect_response(lambda reply: reply.request.headers.get("authorization") == "Bearer wrong"):
        await page.keyboard.type("wrong\n")
    await expect(page.get_by_role("alert")).to_contain_text("not accepted")
    await expect(field).to_be_focused()
    await page.keyboard.type(f"{TOKEN}\n")
    async with await rig.worker():
        await say(page, "say A private matter")
        await expect(page).to_have_title("say A private matter · Dawam")
    await page.get_by_label("Message").fill("A private draft")

    async with page.expect_popup() as opened:
        await page.evaluate("url => void open(url, '', 'noopener')", f"{url}#token=old")
    other = await opened.value
    await expect(other.get_by_role("link", name="A private matter")).to_be_visible()
    await other.get_by_label("Search sessions").fill("private")
    await expect(page.get_by_label("Message")).to_have_value("A private draft")

    await button(other, "Sign out").click()
    for one in (page, other):
        await one.wait_for_function("() => performance.getEntriesByType('navigation')[0].type === 'reload'")
        await expect(one.get_by_label("Token")).to_be_visible()
        assert (one.url, await one.title()) == (url, "Dawam")
        assert await one.evaluate("[sessionStorage.length, localStorage.length]") == [0, 0]
