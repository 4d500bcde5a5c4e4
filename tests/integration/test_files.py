"""Files into a session and out of it, through the client, a plain signal and the tools."""

import base64
import io

import pytest
from PIL import Image as Pillow

from dawam import DawamError, File, Image, Settings, ToolContext, UsageError, tool
from dawam.session.files import MAX_FILE_BYTES
from support.hosts import history_bytes, results
from support.provider import Call, Fail, Say, bash
from support.rig import until

SALES = File(b"north,12345\nsouth,54321\n", "sales.csv")


def calls_for(**calls):
    """A script that makes the call named by the input's first line, and answers with its result."""

    def script(seen):
        if seen.new[0].role == "tool":
            return Say(seen.new[0].text)
        call = calls.get(seen.new[-1].text.partition("\n")[0])
        return Say(calls=[call]) if call else Say("Noted")

    return script


@tool
def total(name: str, context: ToolContext):
    """Sum a CSV file."""
    amount = sum(int(line.split(",")[1]) for line in context.uploads[name].read_text().splitlines())
    return [{"total": amount}, File(f"total,{amount}".encode(), "../report.csv")]


@pytest.mark.slow
async def test_file_goes_in_and_out_and_follows_a_fork_an_export_and_a_removal(rig):
    rig.provider.script = calls_for(
        Show=bash("cat uploads/sales.csv"), Give=Call("Attach", {"path": "uploads/sales.csv"})
    )
    fork, copy, client = f"{rig.session}-fork", f"{rig.session}-copy", rig.client
    async with await rig.worker():
        shown = await client.ask(rig.session, ["Show", SALES])
        assert "north,12345" in shown.text and shown.files == ()
        assert rig.provider.requests[0].user_texts == [
            "Show\n[File: sales.csv]\n[The file sales.csv (24 bytes) is at uploads/sales.csv]"
        ]
        (given,) = (await client.ask(rig.session, "Give")).files
        assert await client.file(rig.session, given) == File(SALES.data, "sales.csv", "text/csv")
        assert (await client.ask(rig.session, "Thanks")).files == ()
        await client.upload(rig.session, b"never used", name="a")
        await client.export(rig.session, rig.folder / "export.zip")
        await client.fork(rig.session, (await rig.items("input"))[0].seq, new=fork)
        await client.stop(rig.session)
        await client.remove(rig.session)
        await until(lambda: not (rig.workspace / "uploads").exists(), 60)
        assert "north,12345" in (await client.ask(fork, "Show")).text
        assert "is at uploads/sales.csv" in rig.provider.requests[-1].user_texts[0]
        await client.stop(fork)
        await client.remove(fork)
    assert [key for folder in ("blobs", "payloads") for key in await client._connection.store.keys(folder)] == []

    (elsewhere := rig.folder / "elsewhere").mkdir()
    rig.setenv(DAWAM_HOME=rig.folder / "other-home")
    client = await rig.connect()
    await client.restore(rig.folder / "export.zip", session=copy)
    assert (await client.file(copy, given)).data == SALES.data
    async with await rig.worker(workspace=elsewhere):
        assert "north,12345" in (await client.ask(copy, "Show", settings=Settings(workspace=str(elsewhere)))).text


@pytest.mark.slow
async def test_backend_with_only_functions_reads_an_upload_on_any_host_and_returns_a_report(rig):
    rig.provider.script = calls_for(Sum=Call("total", {"name": "sales.csv"}), Wrong=Call("total", {"name": "../a"}))
    rig.setenv(DAWAM_STORE=rig.home / "store")
    async with await rig.worker(tools=[total]):
        await rig.client.ask(rig.session, ["Keep this", SALES])
    assert "north,12345\nsouth,54321" in rig.provider.requests[0].user_texts[0]
    (other := rig.folder / "other").mkdir()
    rig.setenv(DAWAM_HOME=rig.folder / "other-home")
    async with await rig.worker(tools=[total], workspace=other):
        answer = await rig.client.ask(rig.session, "Sum")
        assert (await rig.client.ask(rig.session, "Wrong")).text == "No file '../a' was uploaded. There are: sales.csv"
    assert '"total": 66666' in answer.text
    assert await rig.client.file(rig.session, answer.files[0]) == File(b"total,66666", "report.csv", "text/csv")
    assert (other / "uploads/sales.csv").read_bytes() == SALES.data


@pytest.mark.slow
async def test_command_on_the_next_host_finds_earlier_uploads_and_one_sent_while_the_first_was_away(rig):
    rig.provider.script = calls_for(Show=bash("cat uploads/sales.csv uploads/late.txt"))
    rig.setenv(DAWAM_STORE=rig.home / "store", DAWAM_HOST_TIMEOUT=1)
    async with await rig.worker():
        await rig.client.ask(rig.session, ["Keep this", SALES])
    rig.setenv(DAWAM_HOME=rig.folder / "other-home")
    (rig.workspace / "uploads").rename(rig.folder / "on-the-first-host")
    async with await rig.worker():
        await rig.client.ask(rig.session, ["Show", File(b"late", "late.txt")])
    assert (await results(rig))[0].text.startswith(f"{SALES.data.decode()}late")


@pytest.mark.slow
async def test_subagent_reads_its_parents_upload_and_its_file_reaches_the_answer(rig):
    rig.provider.script = calls_for(
        Ask=Call("Agent", {"task": "Sum"}), Sum=Call("total", {"name": "uploads/sales.csv"})
    )
    async with await rig.worker(tools=[total], expose=["total", "Agent"]):
        (report,) = (await rig.client.ask(rig.session, ["Ask", SALES])).files
    assert (await rig.client.file(rig.session, report)).data == b"total,66666"


@pytest.mark.slow
async def test_plain_signal_carries_a_file_but_cannot_name_another_sessions(rig):
    rig.provider.script = calls_for(Show=bash("cat uploads/x"))
    theirs = await rig.client.upload(f"{rig.session}-other", b"private", name="x")
    inline = {"type": "file", "name": "../x", "data": base64.b64encode(b"inline").decode()}
    signals = {
        "no file with its ref": {"payload": [theirs.model_dump()]},
        "not plain base64": {"payload": [inline | {"data": "?"}]},
        "no such field": {"payload": "a", "files": [{"name": "x", "media_type": "a/b", "size": 1, "chunks": ["a"]}]},
        "inline": {"payload": [{"type": "text", "text": "Show"}, inline]},
    }
    async with await rig.worker():
        await rig.client.ask(rig.session, ["Hello", SALES])
        assert b"12345\\nsouth" not in await history_bytes(rig)
        for outcome, fields in signals.items():
            signal = {"id": outcome, "type": "external-input", **fields}
            await rig.temporal.get_workflow_handle(rig.session).signal("input", signal)
            assert outcome in (await rig.client.wait(rig.session, outcome)).text
        with pytest.raises(UsageError, match="no file with its ref"):
            await rig.client.send(rig.session, theirs)
    assert len(await results(rig)) == 1


@pytest.mark.slow
async def test_upload_of_an_unread_input_travels_with_an_export(rig):
    rig.provider.script = calls_for(Show=bash("cat uploads/sales.csv"))
    await rig.client.send(rig.session, ["Show", SALES], input_id="first")
    await rig.client.export(rig.session, rig.folder / "export.zip")
    await rig.temporal.get_workflow_handle(rig.session).terminate()
    rig.setenv(DAWAM_HOME=rig.folder / "other-home")
    client = await rig.connect()
    copy = await client.restore(rig.folder / "export.zip", session=f"{rig.session}-copy")
    async with await rig.worker():
        await client.ask(copy, "Show")
    assert (rig.workspace / "uploads/sales.csv").read_bytes() == SALES.data


@pytest.mark.slow
async def test_import_that_fails_halfway_leaves_none_of_its_files(rig, monkeypatch):
    rig.provider.script = calls_for()
    async with await rig.worker():
        await rig.client.ask(rig.session, ["Keep these", SALES, SALES])
    await rig.client.export(rig.session, rig.folder / "export.zip")
    rig.setenv(DAWAM_HOME=rig.folder / "other-home")
    client = await rig.connect()
    store, written = client._connection.store, []
    put = store.put

    async def put_only_one_file(key, data):
        if SALES.data in data:
            if written:
                raise DawamError("the store is full")
            written.append(key)
        await put(key, data)

    monkeypatch.setattr(store, "put", put_only_one_file)
    with pytest.raises(DawamError, match="the store is full"):
        await client.restore(rig.folder / "export.zip", session=f"{rig.session}-copy")
    assert await store.keys("blobs") == []


@pytest.mark.slow
@pytest.mark.parametrize(("status", "error"), [(501, "Unknown part type: file"), (400, "E1234")])
async def test_provider_that_refuses_a_pdf_gets_a_note_and_still_gets_images(rig, status, error):
    rig.provider.script = lambda seen: Fail(status, error) if any(one.documents for one in seen.messages) else Say("Ok")
    Pillow.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, ["Read", File(b"%PDF-1.7", "a.pdf"), Image(png.getvalue())])
    first, last = (seen.messages[-1] for seen in (rig.provider.requests[0], rig.provider.requests[-1]))
    assert first.documents == (("a.pdf", b"%PDF-1.7"),)
    assert (answer.text, last.images) == ("Ok", 1)
    assert "provider refuses it: a.pdf" in last.text and "is at uploads/a.pdf" in last.text


@pytest.mark.slow
async def test_file_over_the_limit_is_refused_before_it_is_read(rig):
    async def unread():
        raise AssertionError("it was read")
        yield b""

    with (rig.folder / "large").open("wb") as large:
        large.truncate(MAX_FILE_BYTES + 1)
    for source, size in ((unread(), MAX_FILE_BYTES + 1), (rig.folder / "large", None)):
        with pytest.raises(UsageError, match="over the limit of 256 MiB"):
            await rig.client.upload(rig.session, source, size=size)
    assert not (rig.home / "store/blobs").exists()
