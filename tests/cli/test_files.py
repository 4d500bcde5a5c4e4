"""`--file`, `/attach` and `dawam files`."""

import json
import os

import pytest

from dawam import UnknownSessionError
from support.obedient import obedient
from support.provider import Call, Say


@pytest.fixture
def rig(rig):
    def script(seen):
        asks = seen.new[-1].role == "user" and seen.new[-1].text.startswith("Return")
        return Say(calls=[Call("Attach", {"path": "uploads/my sales.csv"})]) if asks else obedient(seen)

    rig.provider.script = script
    (rig.folder / "my sales.csv").write_text("a,b\n")
    return rig


@pytest.mark.slow
async def test_files_are_sent_listed_and_saved_and_nothing_is_replaced(rig, inline):
    (rig.folder / "big.bin").write_bytes(large := os.urandom(17 * 2**20))
    run = ("run", "--session", rig.session)
    first = await rig.dawam(*run, "Return it", "--file", "../my sales.csv")
    assert first.code == 0, first.err
    (made,) = (await rig.items("answer"))[0].files
    assert f"File: my sales.csv (4 B). To save it: dawam files {rig.session} {made.seq}/0 --save .\n" in first.err
    assert (await inline("send", rig.session, "And this", "--file", "../big.bin")).code == 0
    assert (await rig.dawam(*run)).code == 0
    assert (rig.workspace / "uploads/big.bin").read_bytes() == large

    listed = [json.loads(line) for line in (await inline("files", rig.session, "--json")).out.splitlines()]
    assert [(one["source"], one["name"]) for one in listed] == [
        ("user", "my sales.csv"),
        ("Attach", "my sales.csv"),
        ("user", "big.bin"),
    ]
    assert "user    17.0 MiB  big.bin\n" in (await inline("files", rig.session)).out
    (folder := rig.folder / "saved").mkdir()
    (folder / "big.bin").symlink_to(rig.folder / "elsewhere")
    (folder / "my sales.csv").write_text("mine")
    assert (await inline("files", rig.session, f"{made.seq}/0", "big.bin", "--save", folder)).code == 0
    found = {path.name: path.read_bytes() for path in folder.iterdir() if path.exists()}
    assert found == {"my sales.csv": b"mine", "my sales-2.csv": b"a,b\n", "big-2.bin": large}
    assert "has no file 'x'" in (await inline("files", rig.session, "x")).err


async def test_a_file_that_cannot_be_sent_is_named_and_makes_no_session(rig, inline):
    with (rig.workspace / "huge").open("wb") as file:
        file.truncate(2**30)
    causes = {"huge": "huge is over the limit", "..": "..: it is a folder", "gone": "gone: No such file"}
    for command in (("run", "-s", rig.session), ("chat", "-s", rig.session), ("send", rig.session, "Look")):
        for name, cause in causes.items():
            ended = await inline(*command, "--file", "../my sales.csv", "--file", name)
            assert (ended.code, cause in ended.err) == (2, True), ended.err
    with pytest.raises(UnknownSessionError):
        await rig.client.status(rig.session)


@pytest.mark.slow
async def test_chat_attaches_a_file_to_the_next_message_only(rig, terminal):
    chat = terminal(160)
    chat.dawam("chat", "--session", rig.session)
    await chat.shows("/help")
    chat.enter("/attach ~$gone.docx")
    await chat.shows("! cannot use")
    chat.enter(r"/attach ../my\ sales.csv")
    await chat.shows("+ my sales.csv goes with your next message")
    chat.enter("Return it")
    await chat.shows("File: my sales.csv (4 B). To save it: dawam files")
    chat.enter("Thanks")
    await chat.shows("Heard: Thanks")
    assert [len(one.files or ()) for one in await rig.items("input")] == [1, 0]
