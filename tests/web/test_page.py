"""The page, in a real browser."""

import io
import json
import re
import signal
import socket
from urllib.parse import quote

import pytest
from PIL import Image
from playwright.async_api import expect

import dawam
from dawam.local.approval_card import UNSANDBOXED
from support.obedient import WAIT
from support.page import NEEDS_BROWSER, PHONE, button, say, send
from support.provider import Call, Fail, Say, bash
from support.rig import until
from support.sandbox import needs_sandbox

pytestmark = NEEDS_BROWSER
TOKEN = "made-up-for-this-test"


async def test_a_session_is_started_by_keyboard_streams_markdown_and_outlasts_a_reload(rig, visit):
    page = await visit("")
    await expect(page.get_by_text("Nothing needs you")).to_be_visible()
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    for key in ("Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await expect(page.get_by_label("Message")).to_be_focused()
    await page.keyboard.type("stall **Half** a reply\n")
    await expect(page.locator(".reply[aria-busy] strong")).to_have_text("Half")

    await page.get_by_label("Message").fill("say Unsent")
    await page.reload()
    await expect(page.locator(".reply")).to_have_text(["Half a reply"])
    await expect(page.get_by_role("link", name=re.compile(r"chat-[0-9a-f]{8}"))).to_contain_text("Working")
    await button(page, "Interrupt").press("Enter")
    await expect(page.locator(".notice")).to_have_text(["Stopped"])
    await page.get_by_label("Message").press("Enter")
    said = ["stall **Half** a reply", re.compile("^Half a reply.*cut off", re.S), "say Unsent", "Unsent"]
    await expect(page.locator(".input, .reply")).to_have_text(said)
    await page.reload()
    await expect(page.locator(".input, .reply")).to_have_text(said)


@pytest.mark.slow
async def test_a_clock_may_tick_between_the_end_of_a_turn_and_the_next_frame(rig, visit):
    page = await visit()
    await expect(page.get_by_text("No session has this name")).to_be_visible()
    await page.evaluate(
        """async session => {
            const log = (await import("./page/log.js")).logOf(session);
            window.ticks = [];
            window.setInterval = (tick) => void ticks.push(tick);
            log.listeners.add(() => ticks.forEach((tick) => tick()));
        }""",
        rig.session,
    )
    await say(page, "stall")
    await expect(thinking := page.locator(".thinking", has_text="Thinking")).to_be_visible()
    await until(lambda: page.evaluate("ticks.length >= 2"))  # Its clock and the timeline's.
    await rig.client.interrupt(rig.session)
    await expect(page.locator(".notice")).to_have_text(["Stopped"])
    await expect(thinking).to_have_count(0)


@pytest.mark.slow
async def test_calls_show_their_output_diff_subagent_and_overlap(rig, visit):
    (rig.workspace / "a.txt").write_text("one\ntwo\n")
    obey, edit = rig.provider.script, Call("Edit", {"path": "a.txt", "old": "two", "new": "three"})
    calls = [edit, bash(f"echo begun; {WAIT}"), *(Call("Agent", {"task": f"bash echo n{n}; {WAIT}"}) for n in range(7))]
    rig.provider.script = lambda seen: Say(calls=calls) if seen.new[-1].text == "Go" else obey(seen)
    page = await visit()
    await expect(page.get_by_text("No session has this name")).to_be_visible()
    await say(page, "Go")
    await expect(page.locator(".diff :is(del, ins)")).to_have_text(["2-two", "2+three"])
    await expect(page.locator(".column > .is-running .output")).to_have_text("begun")
    # There are more subagents than the browser has connections, and the page still reaches the server.
    await expect(page.get_by_label("Subagent").locator(".call.is-running")).to_have_count(7)
    await say(page, "say Still here")
    await expect(page.get_by_text("Still here", exact=True)).to_be_visible()

    (rig.workspace / "go").touch()
    await expect(page.get_by_label("Subagent").locator(".call.is-done")).to_have_count(7)
    timeline = page.get_by_role("complementary", name="Timeline")
    await expect(timeline).to_contain_text(re.compile(r"up to (9|10) at once"))
    command = await timeline.get_by_role("button", name="echo begun").locator(".span").bounding_box()
    agent = await timeline.locator(".track .is-agent").first.bounding_box()
    assert max(command["x"], agent["x"]) < min(command["x"] + command["width"], agent["x"] + agent["width"])
    await timeline.get_by_role("button", name="echo begun").click()
    await expect(page.locator(".head:focus")).to_contain_text("echo begun")


@pytest.mark.slow
async def test_the_inbox_approves_changes_denies_and_answers_on_a_phone(rig, visit):
    order, long = 2**60 + 1, "x" * 21_000 + " the end"
    question = f"call AskUser {json.dumps({'question': 'Which **colour**?'})}"
    prompts = {
        "changed": f"call refund {json.dumps({'order': order, 'amount': 500, 'note': 'a' + chr(0x202E) + 'b'})}",
        "denied": f"call refund {json.dumps({'order': 2, 'amount': 9, 'note': long})}",
        "asked": f"call Agent {json.dumps({'task': question})}",
    }
    for name, prompt in prompts.items():
        await send(rig, prompt, f"{rig.session}/{name}")
    page = await visit("", **PHONE)
    await expect(page).to_have_title("(3) Dawam")
    await page.get_by_role("link", name="Inbox").click()
    changed, denied, asked = (page.locator(".group", has_text=f"{rig.session}/{name}") for name in prompts)
    await expect(changed.locator("dd")).to_have_text([str(order), "500", "a⟨U+202E⟩b"])
    await expect(denied.locator("dl")).to_contain_text(long)
    assert (
        await page.evaluate("[...document.querySelectorAll('html, .scroller')].map(one => one.scrollWidth)")
        == [360] * 2
    )

    await button(changed, "Change…").click()
    for wrong, cause in [("12,5", "amount must be a number"), ("[]", "amount: ")]:
        await changed.get_by_label("amount").fill(wrong)
        await button(changed, "Approve with changes").click()
        await expect(changed.get_by_role("alert")).to_contain_text(cause)
    await changed.get_by_label("amount").fill("12.5")
    await button(changed, "Approve with changes").click()
    await button(denied, "Deny…").click()
    await denied.get_by_label("Reason").fill("Not that one")
    await button(denied, "Deny").click()
    await asked.get_by_label("Your answer").fill("Teal")
    await button(asked, "Answer").click()
    await expect(page.get_by_text("Nothing needs you")).to_be_visible()

    for name, told in [("changed", f"paid 12.5 on {order}"), ("denied", "Not that one"), ("asked", "Teal")]:
        (result,) = await until(lambda name=name: rig.items("result", f"{rig.session}/{name}"))
        assert told in result.text
    await page.evaluate("place => location.hash = place", f"/sessions/{quote(f'{rig.session}/changed', safe='')}")
    await expect(page.get_by_text("Approved by u-1 with a change to amount")).to_be_visible()


@pytest.mark.slow
async def test_a_customer_is_offered_only_what_they_may_do(rig, visit):
    await send(rig, 'call refund {"order": 1, "amount": 5}')
    staff, customer = await visit(), await visit(grants=())
    await expect(customer.get_by_text("This waits for someone who may approve it")).to_be_visible()
    await expect(customer.get_by_role("button", name=re.compile("^(Approve|Deny|Fork)"))).to_have_count(0)
    await button(staff, "Approve").click()
    await expect(customer.locator(".reply").last).to_contain_text("paid 5.0 on 1")
    await customer.context.clear_cookies()
    await expect(customer.get_by_text("Sign in to Dawam")).to_be_visible()


@pytest.mark.slow
async def test_a_call_that_is_always_allowed_is_not_held_again(rig, visit):
    settings = dawam.Settings(labels={"test": rig.session}, approvals={"Bash": "ask"})
    await rig.client.send(rig.session, "bash git --version", settings=settings)
    page = await visit()
    await page.get_by_role("button", name="Always allow Bash(git").click()
    await expect(page.get_by_role("status")).to_have_text("Idle")
    await say(page, "bash git --version")
    await expect(page.locator(".call.is-done")).to_have_count(2)


@pytest.mark.slow
@needs_sandbox
async def test_cards_show_a_diff_and_that_a_command_leaves_the_sandbox(rig, visit):
    (rig.workspace / "a.txt").write_text("kept\ngone\n")
    write = Call("Write", {"path": "a.txt", "content": "kept\n<b>new</b>\u202e\n"})
    calls = [write, Call("Bash", {"command": "echo out", "unsandboxed": True})]
    rig.provider.script = lambda seen: Say("Done") if seen.turn else Say(calls=calls)
    settings = dawam.Settings(labels={"test": rig.session}, approvals={"Write": "ask"})
    await rig.client.send(rig.session, "Go", settings=settings)
    inbox, clerk = await visit(""), await visit(grants={"approve", "deny", "allow"})
    for page in (inbox, clerk):
        await expect(page.locator(".request :is(del, ins)")).to_have_text(["2-gone", "2+<b>new</b>⟨U+202E⟩"])
        await expect(page.get_by_label("Approval of Bash")).to_contain_text(UNSANDBOXED)
    await expect(clerk.locator(".gist").last).to_have_text("(unsandboxed) echo out")
    await expect(clerk.get_by_label("Approval of Bash").get_by_role("button")).to_have_text(["Deny…"])
    await button(clerk.get_by_label("Approval of Write"), "Approve").click()
    await button(inbox, "Always allow Unsandboxed(echo out)").click()
    await expect(clerk.locator(".call.is-done")).to_have_count(2)


@pytest.mark.slow
async def test_a_subagents_call_is_approved_in_its_roots_conversation(rig, visit):
    await send(rig, f"call Agent {json.dumps({'task': 'call refund ' + json.dumps({'order': 1, 'amount': 5})})}")
    page = await visit()
    await expect(page.locator(".has-agent > .head")).to_contain_text("Waiting")
    await expect(page.get_by_label("Approval of refund")).to_contain_text("From a subagent")
    await button(page, "Approve").click()
    await expect(page.get_by_label("Subagent").locator(".call.is-done")).to_contain_text("paid 5.0 on 1")


@pytest.mark.slow
async def test_text_runs_no_script_and_loads_no_image(rig, visit):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/a.png"
        markup = f'<img src="{url}" onerror="window.ran=1"><script>window.ran=1</script>'
        text = f"{markup}\n\n![chart]({url}) [run](javascript:window.ran=1) [here](#token=x)\n\n| a |\n| -: |\n| 1 |"
        (rig.workspace / "a.txt").write_text(text)
        rig.provider.script = lambda seen: Say(
            text, [] if seen.turn else [bash("cat a.txt"), Call(markup[:60], markup)]
        )
        page = await visit()
        await say(page, text)
        await expect(page.locator(".call:is(.is-done, .is-failed)")).to_have_count(2)
        await expect(page.get_by_role("status")).to_have_text("Idle")
        for head in await page.locator(".head").all():
            await head.click()
        for place in (".input", ".reply", ".output", ".arguments:has-text('img')"):
            await expect(page.locator(place).first).to_contain_text(markup)
        await expect(page.locator("main :is(img, script)")).to_have_count(0)
        await expect(page.locator(".reply").first.locator("a[href]")).to_have_text(["Image: chart"])
        await expect(page.get_by_role("cell").first).to_have_attribute("align", "right")
        assert await page.evaluate("window.ran") is None
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.mark.slow
async def test_an_image_is_attached_and_a_message_with_a_broken_one_is_kept(rig, visit):
    Image.new("RGB", (30, 20)).save(png := io.BytesIO(), "PNG")
    page = await visit()
    picker, message = page.locator("[type=file]"), page.get_by_label("Message")
    await picker.set_input_files({"name": "broken.png", "mimeType": "image/png", "buffer": b"no image"})
    await message.fill("Like this")
    await message.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("cannot use broken.png")
    await button(page, "Remove broken.png").click()
    await expect(message).to_have_value("Like this")
    await picker.set_input_files({"name": "dot.png", "mimeType": "image/png", "buffer": png.getvalue()})
    await message.press("Enter")
    await expect(page.get_by_alt_text("dot.png")).to_have_js_property("naturalWidth", 30)
    await until(lambda: any(one.images for seen in rig.provider.requests for one in seen.messages))

    # Only a worker can tell that this caller's context is wrong, so the message has been sent by then.
    await (other := await visit(context="no number")).get_by_label("Message").fill("say Mine")
    await other.keyboard.press("Enter")
    await expect(other.locator(".notice.is-error")).to_contain_text("A message was refused: context")
    await expect(other.get_by_label("Message")).to_have_value("say Mine")


@pytest.mark.slow
async def test_a_failure_is_shown_and_continued_and_a_session_forks_both_ways(rig, visit):
    obey, failures = (
        rig.provider.script,
        [Fail(401, "the key has expired"), Fail(429, "slow down", headers={"retry-after": "2"})],
    )
    rig.provider.script = lambda seen: failures.pop() if failures else obey(seen)
    page = await visit()
    await say(page, "say One")
    await expect(page.locator(".notice.is-warning")).to_contain_text(re.compile("Trying again.*slow down"))
    await expect(page.locator(".notice.is-error")).to_contain_text("the key has expired")
    await button(page, "Continue").click()
    await expect(page.locator(".reply")).to_have_count(1)
    await say(page, "say Two")
    await expect(page.locator(".reply.is-answer")).to_have_count(2)

    await button(page, "Fork from here").first.click()
    await page.get_by_label("Name of the new session").fill(f"{rig.session} b")
    await button(page, "Create fork").click()
    await expect(page.get_by_text(f"Forked from {rig.session}")).to_be_visible()
    await say(page, "say Three")
    await expect(page.locator(".input")).to_have_text(["say One", "say Three"])
    await page.go_back()
    await expect(page.locator(".input")).to_have_text(["say One", "say Two"])
    await button(page, "Fork from here").first.click()
    await page.get_by_label("Rewind this session").check()
    await button(page, "Rewind").click()
    await expect(page.locator(".input")).to_have_text(["say One"])


@pytest.mark.slow
async def test_a_long_session_draws_its_end_and_keeps_the_readers_place(rig, visit):
    obey = rig.provider.script
    rig.provider.script = lambda seen: (
        Say(calls=[Call("Absent", {"n": f"{seen.turn}.{n}"}) for n in range(40)]) if seen.turn < 5 else obey(seen)
    )
    await send(rig, "Go")
    await until(lambda: rig.items("answer"))
    page = await visit()
    await expect(page.locator(".reply")).to_be_in_viewport()
    assert await page.locator(".call").count() < 60
    first = page.locator(f"[data-call='{await page.locator('.call').first.get_attribute('data-call')}']")
    await page.get_by_role("button", name="Show earlier").click()
    await expect(page.locator(".call").nth(150)).to_be_attached()
    await rig.client.send(rig.session, "say More")
    await expect(page.get_by_text("More", exact=True)).to_be_attached()
    await expect(first).to_be_in_viewport()
    await button(page, "Latest").click()
    await expect(page.get_by_text("More", exact=True)).to_be_in_viewport()


@pytest.mark.slow
async def test_it_asks_for_serves_token_and_goes_on_after_the_server_is_killed(rig, tab):
    async def serve(port):
        process = rig.spawn("serve", "--port", port, "--task-queue", rig.queue, env={"DAWAM_SERVE_TOKEN": TOKEN})
        return process, await until(lambda: process.out.strip())

    (server, url), page = await serve(0), await tab()
    await page.goto(f"{url}#/sessions/{rig.session}")
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("not accepted")
    await page.get_by_label("Token").fill(TOKEN)
    await page.keyboard.press("Enter")
    await say(page, f"bash {WAIT}")
    await expect(page.get_by_text(f"Waiting for a worker on the queue {rig.queue}")).to_be_visible()
    async with await rig.worker():
        await expect(page.locator(".call.is-running")).to_be_visible()
        server.kill()
        await expect(page.get_by_text("Reconnecting")).to_be_visible()
        await page.get_by_label("Message").fill("say Kept")
        await page.keyboard.press("Enter")
        await expect(page.locator(".dock").get_by_role("alert")).to_contain_text("cannot be reached")
        (rig.workspace / "go").touch()
        await until(lambda: rig.items("answer"))

        await serve(url.rstrip("/").rpartition(":")[2])
        await expect(page.locator(".call.is-done")).to_contain_text("built-42")
        await expect(page.locator(".dock").get_by_role("alert")).to_contain_text("It is back now")
        await page.keyboard.press("Enter")
        await expect(page.locator(".reply.is-answer").last).to_have_text("Kept")
    await expect(page.locator(".input")).to_have_text([f"bash {WAIT}", "say Kept"])
    await expect(page.locator(".reply")).to_have_count(len([one for one in await rig.items("response") if one.text]))
    await expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.slow
async def test_the_demo_plays_with_no_key_and_loads_nothing_from_elsewhere(rig, tab):
    demo, page, asked = rig.spawn("demo", "--web", env={"DAWAM_MODEL": None, "DAWAM_DENY": "Bash"}), await tab(), []
    link = (await until(lambda: re.search(r"http\S+", demo.out), 60))[0]
    page.on("request", lambda request: asked.append(request.url))
    await page.goto(link)
    await expect(page.locator(".diff ins")).to_contain_text("total >= FREE_FROM")
    assert "token" not in page.url
    await button(page, "Approve").click()
    await page.get_by_label("Your answer").fill("Yes")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("table")).to_contain_text("Refunded $4.95 on order 1042")
    await expect(page.get_by_label("Subagent")).to_contain_text("Only order 1042")
    await expect(page.get_by_role("link", name="weekly-orders")).to_contain_text("$0.0")
    await expect(page.get_by_label("Temporal UI")).to_have_attribute(
        "href", re.compile("/workflows/free-shipping-bug$")
    )
    assert [url for url in asked if not url.startswith(link.partition("#")[0])] == []
    demo.signal(signal.SIGINT)
    assert ((await demo.ended()).code, demo.err) == (0, "")


@pytest.mark.slow
async def test_a_turns_request_is_shown_as_text_and_only_with_its_grant(rig, visit):
    page = await visit()
    await send(rig, "say <img src=x onerror=alert(1)>")
    await expect(page.locator(".reply")).to_have_count(1)
    await rig.client.ask(rig.session, "say Again", settings=dawam.Settings(system_prompt="House rules"))
    await expect(page.locator(".reply")).to_have_count(2)
    await button(page, "Request").click()
    dialog = page.get_by_role("dialog", name="Request of turn 2")
    await expect(dialog.locator("pre").first).to_contain_text("House rules")
    await expect(dialog.locator(".notice")).to_contain_text("the system prompt changed at line 1")
    await button(dialog, "Previous turn").click()
    await expect(page.locator("dialog pre").last).to_have_text("say <img src=x onerror=alert(1)>")
    await page.keyboard.press("Escape")
    await button(page, "Request of turn 1").click()
    await expect(page.get_by_role("dialog", name="Request of turn 1")).to_be_visible()

    other = await visit(grants=["details"])
    await expect(other.locator(".reply")).to_have_count(2)
    await expect(other.get_by_role("button", name=re.compile("^Request"))).to_have_count(0)
