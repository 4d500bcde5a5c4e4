"""Only a press that was meant for it approves a call."""

import pytest
from playwright.async_api import expect

import dawam
from support.page import IN_BROWSER, PHONE, button, call, send
from support.provider import Call, Say, bash
from support.rig import until

pytestmark = IN_BROWSER
LONG = "A line.\n\n" * 60

AS_A_CARD_GOES = """() => void (window.going = new Promise((resolve) => {
    const first = document.querySelector(".request");
    (function look() {
        if (first.isConnected) return requestAnimationFrame(look);
        const { x, y } = document.querySelector(".request .primary").getBoundingClientRect();
        resolve([[x + 20, y + 10], performance.timeOrigin + performance.now()]);
    })();
}))"""


class Hand:
    """A finger or a mouse. Each press carries the time at which it is made, so a slow machine does not delay it."""

    def __init__(self, page, devtools, is_finger):
        self.page, self.devtools, self.is_finger = page, devtools, is_finger

    async def press(self, spot, at=None):
        at = at or await self.page.evaluate("performance.timeOrigin + performance.now()")
        place = {"x": spot[0], "y": spot[1]}
        for is_down in (True, False):
            if self.is_finger:
                event = {"type": "touchStart" if is_down else "touchEnd", "touchPoints": [place] * is_down}
            else:
                event = {"type": "mousePressed" if is_down else "mouseReleased", "button": "left", "clickCount": 1}
                event |= place
            method = "Input.dispatchTouchEvent" if self.is_finger else "Input.dispatchMouseEvent"
            await self.devtools.send(method, event | {"timestamp": at / 1000})
        return at


@pytest.fixture(params=["finger", "mouse"])
def reach(request, visit):
    async def reach(*place):
        page = await visit(*place, **(PHONE if request.param == "finger" else {}))
        await page.evaluate(
            """() => {
                window.submitted = [];
                addEventListener("submit", (event) => submitted.push(event.submitter.textContent.trim()), true);
            }"""
        )
        return page, Hand(page, await page.context.new_cdp_session(page), request.param == "finger")

    return reach


async def spot_of(target):
    await expect(target).to_be_enabled()
    box = await target.bounding_box()
    return box["x"] + min(box["width"] / 2, 30), box["y"] + box["height"] / 2


async def hold_a_command(rig):
    obey = rig.provider.script
    rig.provider.script = lambda seen: obey(seen) if seen.turn else Say(LONG, [bash("git --version")])
    settings = dawam.Settings(labels={"test": rig.session}, approvals={"Bash": "ask"})
    await rig.client.send(rig.session, "Go", settings=settings)


async def test_a_double_tap_on_a_button_that_opens_or_closes_a_form_decides_nothing(rig, reach):
    await hold_a_command(rig)
    page, hand = await reach()
    for first, second in [
        ("Change…", "Approve with changes"),
        ("Back", "Approve"),
        ("Deny…", "Deny"),
        ("Back", "Always"),
    ]:
        await expect(page.locator(".request [aria-disabled], .request :disabled")).to_have_count(0)
        at = await hand.press(await spot_of(button(page, first)))
        # Wherever the layout puts the deciding button, the second tap is made to land on it.
        deciding = page.locator(".choices").get_by_role("button", name=second).first
        await deciding.scroll_into_view_if_needed()
        box = await deciding.bounding_box()
        await hand.press((box["x"] + 20, box["y"] + 10), at + 300)
        assert await page.evaluate("submitted") == [], first
    await hand.press(await spot_of(button(page, "Approve")))
    await expect(page.locator(".call.is-done")).to_contain_text("git version")


@pytest.mark.parametrize("place", ["inbox", "session"])
async def test_a_card_that_takes_anothers_place_is_not_approved_by_a_press_meant_for_that(rig, reach, place):
    names = [f"{rig.session}-{number}" for number in range(3)] if place == "inbox" else [rig.session]
    calls = [Call("refund", {"order": number, "amount": 5}) for number in range(3 // len(names))]
    rig.provider.script = lambda seen: Say("Done") if seen.turn else Say(calls=calls)
    for name in names:
        await send(rig, "Go", name)
        await until(lambda name=name: rig.items("call", name))
    page, hand = await reach("inbox" if place == "inbox" else f"sessions/{rig.session}")
    await page.set_viewport_size({"width": page.viewport_size["width"], "height": 1400})
    await expect(approve := button(page, "Approve")).to_have_count(3)
    await expect(page.locator(".request [aria-disabled], .request :disabled")).to_have_count(0)
    await page.evaluate(AS_A_CARD_GOES)
    await rig.client.deny(names[0], "call00001")
    spot, at = await page.evaluate("going")
    await hand.press(spot, at + 200)
    assert await page.evaluate("submitted") == []

    await hand.press(await spot_of(approve.first))
    await expect(approve).to_have_count(1)


async def test_a_card_that_another_above_it_pushes_along_waits_but_one_that_is_scrolled_to_does_not(rig, reach):
    for number in range(2):
        await send(rig, call("refund", order=number, amount=5, note="A line.\n" * 40), f"{rig.session}-{number}")
        await until(lambda number=number: rig.items("call", f"{rig.session}-{number}"))
    page, hand = await reach("inbox")
    await expect(approve := button(page, "Approve")).to_have_count(2)
    await expect(approve.last).to_be_enabled()
    move = """([last, opens]) => new Promise((resolve) => {
        if (opens) document.querySelector("[name=deny]").click();
        requestAnimationFrame(() => {
            last.scrollIntoView({ block: "center" });
            const { x, y } = last.getBoundingClientRect();
            resolve([[x + 20, y + 10], performance.timeOrigin + performance.now()]);
        });
    })"""
    last = await approve.last.element_handle()
    await hand.press(*await page.evaluate(move, [last, True]))
    assert await page.evaluate("submitted") == []
    await page.locator(".scroller").evaluate("box => box.scrollTop = 0")
    await expect(approve.last).to_be_enabled()
    await hand.press(*await page.evaluate(move, [last, False]))
    await page.wait_for_function("() => submitted.length === 1")


async def test_a_second_or_a_held_key_decides_nothing(rig, visit):
    await hold_a_command(rig)
    page = await visit()
    await expect(button(page, "Approve")).to_be_enabled()
    field, keyboard = page.get_by_label("command"), page.keyboard
    for opener, focused in [("Deny…", page.get_by_label("Reason")), ("Change…", field)]:
        await button(page, opener).focus()
        await keyboard.down("Enter")
        await expect(focused).to_be_focused()
        await keyboard.down("Enter")
        await keyboard.up("Enter")
        await expect(focused).to_have_value("git --version" if focused is field else "")
        await keyboard.press("Shift")
        await button(page, "Back").press("Enter")
        await expect(button(page, opener)).to_be_focused()
        await keyboard.press("Shift")

    devtools = await page.context.new_cdp_session(page)
    at = await page.evaluate("performance.timeOrigin + performance.now()") / 1000
    await button(page, "Deny…").focus()
    for delay in (0, 0.3):
        for kind in ("keyDown", "keyUp"):
            key = {"type": kind, "key": "Enter", "windowsVirtualKeyCode": 13, "text": "\r", "timestamp": at + delay}
            await devtools.send("Input.dispatchKeyEvent", key)
        await expect(page.get_by_label("Reason")).to_be_focused()
    await keyboard.press("Shift")
    await button(page, "Back").press("Enter")
    await expect(button(page, "Deny…")).to_be_focused()
    await keyboard.press("Shift+Tab")
    await keyboard.press("Shift+Tab")
    await expect(button(page, "Approve")).to_be_focused()
    assert await rig.items("control") == []
    await keyboard.press("Enter")
    await expect(page.locator(".call.is-done")).to_contain_text("git version")
