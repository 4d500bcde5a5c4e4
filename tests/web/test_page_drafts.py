"""Nothing that a person has entered is lost on its way to the session."""

import asyncio
import io
import re

import pytest
from PIL import Image
from playwright.async_api import expect

from support.page import IN_BROWSER, button, say
from support.rig import until

pytestmark = IN_BROWSER
INPUTS = re.compile("/inputs")


def picture(name="dot.png"):
    Image.new("RGB", (30, 20)).save(png := io.BytesIO(), "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": png.getvalue()}


async def hold_messages(page):
    """Keeps the page's messages from the server until the returned event is set."""
    released = asyncio.Event()

    async def hold(route):
        await released.wait()
        await route.continue_()

    await page.route(INPUTS, hold)
    return released


def stored_files(page):
    """The number of files in the browser's database. It is read after whatever the page has begun to write."""
    return page.evaluate(
        """() => new Promise((resolve) => {
            indexedDB.open(`dawam files ${location.pathname}`).onsuccess = ({ target: { result: database } }) => {
                if (!database.objectStoreNames.length) resolve(0);
                else database.transaction("files").objectStore("files").count().onsuccess =
                    ({ target }) => resolve(target.result);
                database.close();
            };
        })"""
    )


async def test_keys_after_enter_begin_the_next_message_even_as_a_session_starts(rig, visit):
    page = await visit("new")
    released = await hold_messages(page)
    await page.get_by_label("Name of the session").fill(rig.session)
    await page.get_by_label("Message").press_sequentially("say One\nsay Two\nsay Th")
    await expect(page.locator(".is-sending p")).to_have_text(["say One", "say Two"])
    released.set()
    await expect(page.locator(".reply").last).to_contain_text("Two")
    await page.keyboard.type("ree\n")
    await expect(page.locator(".reply").last).to_have_text("Three")
    assert [one.text for one in await rig.items("input")] == ["say One", "say Two", "say Three"]


async def test_a_message_that_fails_goes_back_before_what_was_typed_since(visit):
    page, routes = await visit(), asyncio.Queue()
    await page.route(INPUTS, lambda route: routes.put_nowait(route))
    await page.locator("[type=file]").set_input_files(picture())
    await page.get_by_label("Message").press_sequentially("One\nTwo\nThr")
    await (await routes.get()).abort()
    await expect(page.get_by_label("Message")).to_have_value("One\nTwo\nThr")
    await expect(button(page, "Remove dot.png")).to_be_visible()
    await expect(page.get_by_role("alert")).to_contain_text("It is back now, so try again")


@pytest.mark.parametrize("typed_on", ["", "say Tw"])
async def test_a_message_that_arrived_though_its_reply_was_lost_leaves_the_box(visit, typed_on):
    page, routes = await visit(), asyncio.Queue()
    await page.route(INPUTS, lambda route: routes.put_nowait(route))
    await page.get_by_label("Message").press_sequentially(f"say Once\n{typed_on}")
    request = (route := await routes.get()).request
    await route.abort()
    await expect(page.get_by_role("alert")).to_be_visible()
    await page.request.fetch(request)
    await expect(page.locator(".input, .reply")).to_have_text(["say Once", "Once"])
    await expect(page.get_by_label("Message")).to_have_value(typed_on)
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_first_message_whose_reply_was_lost_starts_one_session_though_the_person_typed_on(rig, visit):
    page, routes = await visit("new"), asyncio.Queue()
    await page.route(INPUTS, lambda route: routes.put_nowait(route), times=1)
    await page.get_by_label("Message").press_sequentially("say One\nsay Tw")
    await (route := await routes.get()).fetch()
    await route.abort()
    await expect(page.get_by_label("Message")).to_have_value("say One\nsay Tw")
    await page.keyboard.type("o\n")
    await expect(page.locator(".reply").last).to_contain_text("Two")
    (session,) = re.findall("sessions/(.*)/inputs", route.request.url)
    assert [one.text for one in await rig.items("input", session)] == ["say One", "say Two"]


async def test_attachments_outlast_a_reload_and_are_kept_no_longer_than_needed(visit):
    page = await visit()
    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Some notes"}
    await page.locator("[type=file]").set_input_files([picture(), notes, picture("other.png")])
    await button(page, "Remove other.png").click()
    assert await stored_files(page) == 2
    await page.reload()
    await say(page, "Look")
    await expect(page.get_by_alt_text("dot.png")).to_have_js_property("naturalWidth", 30)
    await expect(page.get_by_role("main").get_by_role("link", name="notes.txt")).to_contain_text("10 B")

    async def has_none():
        return await stored_files(page) == 0

    await until(has_none)
    await page.locator("[type=file]").set_input_files(picture())
    await page.get_by_label("Message").fill("Private")
    await page.evaluate("import('./page/kept.js').then((kept) => kept.forgetKept())")
    await expect(page.get_by_label("Message")).to_have_value("")
    assert (await page.evaluate("sessionStorage.length"), await stored_files(page)) == (0, 0)


async def test_cells_are_pasted_as_text_and_a_picture_as_a_file(visit):
    page = await visit(permissions=["clipboard-read", "clipboard-write"])
    message = page.get_by_label("Message")

    async def paste(texts):
        await message.focus()
        await page.evaluate(
            """async (texts) => {
                const canvas = new OffscreenCanvas(9, 9);
                canvas.getContext("2d");
                await navigator.clipboard.write([new ClipboardItem({ ...texts, "image/png": canvas.convertToBlob() })]);
            }""",
            texts,
        )
        await message.press("Control+V")

    await paste({"text/plain": "1\t2", "text/html": "<table><tr><td>1<td>2</table>"})
    await expect(message).to_have_value("1\t2")
    await paste({"text/html": "<img>"})
    await expect(page.locator(".attached button")).to_have_text(["image.png"])
