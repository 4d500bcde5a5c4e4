"""The page in a real browser: the steps that its tests share."""

import json

import pytest
from playwright.async_api import expect

import dawam

from .browser import CHROMIUM

NEEDS_BROWSER = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
IN_BROWSER = [pytest.mark.slow, NEEDS_BROWSER]
expect.set_options(timeout=30_000)
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await button(page, "Send").click()
    await expect(page.locator(".is-sending")).to_have_count(0)
    await expect(page.get_by_label("Message")).to_have_value("")


async def send(rig, text, session=None):
    await rig.client.send(session or rig.session, text, settings=dawam.Settings(labels={"test": rig.session}))


def call(tool, **arguments):
    """The prompt that makes the scripted model call a tool."""
    return f"call {tool} {json.dumps(arguments)}"
