"""Files over HTTP, and in the page."""

import asyncio
import base64
import os
from pathlib import Path

import pytest
from playwright.async_api import expect

from support.page import NEEDS_BROWSER, button, call, say
from support.provider import Say
from support.web import at, folder_of, mounted

ODD_NAME = 'a"\r\nX-Odd: é%41.html'


def kept(rig):
    """The files in the store that could hold an upload."""
    return [path for path in rig.home.rglob("*") if path.is_file() and {"blobs", "payloads"} & {*path.parts[-3:-1]}]


@pytest.mark.slow
async def test_a_file_goes_in_by_either_way_and_comes_out_only_as_a_download_for_its_tenant(rig, caller):
    own, other = (caller(labels={"tenant": name}, write=True) for name in (rig.session, "other"))
    large, page = os.urandom(5 * 2**20), b"<script>alert(1)</script>"

    async def pieces():
        yield large[:100]
        yield large[100:]

    sent = await own.post(at(rig.session, "files"), params={"name": "../../big.bin"}, content=pieces())
    assert sent.status_code == 201, sent.text
    assert (await other.post(at(rig.session, "files"), content=b"x")).status_code == 404
    stolen = await other.say(f"{rig.session}-other", [sent.json()])
    assert (stolen.status_code, "uploaded to this session" in stolen.text) == (400, True)

    inline = {"type": "file", "name": ODD_NAME, "media_type": "text/html", "data": base64.b64encode(page).decode()}
    async with await rig.worker(expose=["Attach"]):
        assert (await own.ask(rig.session, [sent.json(), inline]))["state"] == "answered"
        assert (await folder_of(rig) / "uploads/big.bin").read_bytes() == large
        (made,) = (await own.ask(rig.session, call("Attach", path="uploads/big.bin")))["files"]
    back = await own.get(path := at(rig.session, "files", made["seq"], made["index"]))
    assert (back.content == large, back.headers["content-length"]) == (True, str(len(large)))
    assert (await other.get(path)).status_code == 404

    log = await own.log(rig.session)
    assert "blobs/" not in str(log)
    assert [one["kind"] for one in log if "files" in one] == ["input", "result", "answer"]
    seq = next(one["seq"] for one in log if "files" in one)
    shown = await own.get(at(rig.session, "files", seq, 1))
    assert (shown.content, shown.headers["content-type"]) == (page, "application/octet-stream")
    assert (shown.headers["x-content-type-options"], shown.headers["content-security-policy"]) == ("nosniff", "sandbox")
    assert shown.headers["content-disposition"] == (
        "attachment; filename=\"a___X-Odd_ __41.html\"; filename*=UTF-8''a___X-Odd_%20%C3%A9%2541.html"
    )
    for place in [(seq, 2), (seq, -1), (1, 0), (-1, 0), (10**30, 0)]:
        assert (await own.get(at(rig.session, "files", *place))).status_code == 404, place

    (rig.home / "store" / (await rig.items("result"))[0].files[0].blob).unlink()
    assert (await own.get(path)).status_code == 503


@pytest.mark.parametrize(
    "start", [b"Content-Length: 1001\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001]
)
async def test_a_large_file_is_refused_before_it_has_been_sent_and_leaves_nothing(rig, start):
    async with mounted(rig.client, max_bytes=1000) as caller:
        http = caller(sessions=True, write=True)
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        head = f"POST /agent{at(rig.session, 'files')} HTTP/1.1\r\nHost: a\r\nWho: {http.headers['who']}\r\n"
        writer.write(head.encode() + start)
        reply = await asyncio.wait_for(reader.readuntil(b"}"), 10)
        writer.close()
        assert reply.startswith(b"HTTP/1.1 413") and b"a file may have 1000 bytes at most" in reply
        assert ((await http.get(at(rig.session))).status_code, kept(rig)) == (404, [])


async def test_an_upload_needs_the_right_to_write_and_may_claim_a_new_name(rig, caller, anyone):
    path = at(rig.session, "files")
    assert (await caller(sessions=True).post(path, content=b"x")).status_code == 403
    assert (await anyone.post(path, files={"file": b"x"})).status_code == 415
    assert (await anyone.post(at(f"{rig.session}/call00001", "files"), content=b"x")).status_code == 403
    assert kept(rig) == []
    tries = [await anyone.post(path, params={"new_for": one}, content=b"") for one in ("mine", "mine", "theirs")]
    assert ([one.status_code for one in tries], bool(kept(rig))) == ([201, 201, 409], True)
    message = {"id": "mine", "type": "external-input", "payload": [tries[0].json()]}
    assert (await anyone.post(at(rig.session, "inputs"), params={"new": True}, json=message)).status_code == 202


async def saved(page, link):
    async with page.expect_download() as started:
        await link.click()
    download = await started.value
    return download.suggested_filename, Path(await download.path()).read_bytes()


@pytest.mark.slow
@NEEDS_BROWSER
async def test_the_page_sends_picked_and_dropped_files_and_saves_what_comes_back(rig, visit):
    page = await visit("new")
    picker, drawing = page.locator("[type=file]"), b"<svg onload='window.ran=1'/>"
    await page.get_by_label("Name of the session").fill(rig.session)
    with (huge := rig.folder / "huge.zip").open("wb") as file:
        file.truncate(257 * 2**20)
    await picker.set_input_files(huge)
    await expect(page.get_by_role("alert")).to_contain_text("huge.zip is over the limit of 256 MiB")
    await picker.set_input_files({"name": "<b>é.svg", "mimeType": "image/svg+xml", "buffer": drawing})
    await expect(button(page, "Remove <b>é.svg")).to_be_visible()
    dropped = await page.evaluate_handle("""() => {
        const given = new DataTransfer();
        given.items.add(new File(["a,b"], "sales.csv"));
        given.items.add(new File(["no image"], "broken.png", { type: "image/png" }));
        return given;
    }""")
    await page.locator("h1").last.dispatch_event("drop", {"dataTransfer": dropped})
    await expect(button(page, "Remove sales.csv")).to_be_visible()
    await button(page, "Send").click()
    # The uploads have started the session, which must not make its name a taken one.
    await expect(page.get_by_role("alert")).to_contain_text("cannot use broken.png")
    await button(page, "Remove broken.png").click()
    await button(page, "Send").click()
    await expect(page.locator(".input .files a")).to_have_text(["_b_é.svg 28 B", "sales.csv 3 B"])
    await expect(page.locator(".reply.is-answer")).to_have_count(1)
    assert await saved(page, page.get_by_role("main").get_by_role("link", name="é.svg")) == ("_b_é.svg", drawing)

    await say(page, call("Attach", path="uploads/sales.csv"))
    await expect(link := page.locator(".reply.is-answer + .files a")).to_have_text("sales.csv 3 B")
    await expect(page.locator(".call .files")).to_have_count(0)
    # With a token, the page fetches the bytes itself.
    await page.evaluate("localStorage.setItem(`dawam token ${location.pathname}`, 'any')")
    assert await saved(page, link) == ("sales.csv", b"a,b")
    assert await page.evaluate("window.ran") is None


@pytest.mark.slow
async def test_chat_clients_get_what_was_typed_and_links_that_work_in_a_session_named_with_dots(rig, anyone):
    name, path, rig.provider.script = ".", ".%E2%80%8B", [Say("Seen")]
    parts = [
        {"type": "text", "text": "Look"},
        {"type": "text", "text": "LIMIT = 100", "attached": True},
        {"type": "file", "name": "a.txt", "data": "SGk="},
    ]
    async with await rig.worker():
        await anyone.post(f"/sessions/{path}/inputs", json={"id": "one", "type": "external-input", "payload": parts})
        await rig.client.wait(name, "one")
        file, text = (await anyone.get(f"/vercel-ai/{path}/messages")).json()[0]["parts"]
        run = {"threadId": name, "runId": "r", "messages": [], "tools": [], "context": [], "forwardedProps": {}}
        events = (await anyone.post("/ag-ui", json=run)).text
    assert text["text"] == "Look"
    assert (await anyone.get(anyone.base_url.join(file["url"]))).text == "Hi"
    assert file["url"] in events
    assert "LIMIT" not in events
