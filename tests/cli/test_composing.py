"""Writing a message in `chat`: naming files, completing them, pasting, and calling a skill."""

import os
import re

import pytest
from PIL import Image as Picture
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from dawam import Image, UsageError
from dawam.activities.credentials import Credentials
from dawam.frontends.cli.chat.attachments import Attachments
from dawam.frontends.cli.chat.completion import ChatCompleter, fuzzy
from dawam.frontends.cli.chat.pastes import Pastes
from dawam.local.named_files import NamedFiles
from support.provider import Call, Say
from support.rig import until


@pytest.fixture
def folder(tmp_path):
    files = ["src/shop/refunds.py", "src/shop/orders.py", "tests/test_refunds.py", "my notes/to do.md", ".env"]
    for name in [*files, ".git/config", "node_modules/left/refunds.js"]:
        (path := tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"Text of {path.name}\n")
    (tmp_path / "secret").write_text("hunter2\n")
    return tmp_path / "work"


@pytest.fixture
def attachments(folder):
    return Attachments(NamedFiles(folder, Credentials((), ())), [])


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("See @ref", ["@src/shop/refunds.py", "@tests/test_refunds.py"]),
        ("@ORDpy", ["@src/shop/orders.py", "@src/shop/refunds.py"]),
        ("@shop/ref", ["@src/shop/refunds.py"]),
        ("@tests/", ["@tests/test_refunds.py"]),
        ("@todo", ['@"my notes/to do.md"']),
        ('@"my notes/t', ['@"my notes/to do.md"']),
        ("@../secr", ["@../secret"]),
        ("@.en", ["@.env"]),
        ("@config", []),
        ("ann@ref", []),
        ("@[^]", []),
        ("@~\0/", []),
        ("/st", ["/status"]),
        ("Go /st", []),
    ],
)
def test_completion_finds_a_path_by_any_of_its_letters(folder, typed, offered):
    completer = ChatCompleter({"/status": "", "/help": ""}, NamedFiles(folder, Credentials((), ())))
    assert [one.text for one in completer.get_completions(Document(typed), CompleteEvent())] == offered


@pytest.mark.parametrize("name", ["Screenshot at 9.41\u202fAM.txt", "no\xa0break.txt", "漢\u3000字.txt"])
def test_name_with_another_kind_of_space_is_completed_and_attached(folder, attachments, name):
    (folder / name).write_text("Found")
    (folder / "\x1b]0;title\x07.txt").touch()
    completer = ChatCompleter({}, NamedFiles(folder, Credentials((), ())))
    (offered,) = completer.get_completions(Document("@.txt"), CompleteEvent())
    assert "Found" in attachments.take(offered.text)[0].text


def test_folder_that_cannot_be_examined_does_not_end_the_search(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for _ in range(20):  # Its path grows too long for the system.
        os.mkdir("d" * 250)  # noqa: PTH102
        os.chdir("d" * 250)
    completer = ChatCompleter({}, NamedFiles(folder, Credentials((), ())))
    assert [one.text for one in completer.get_completions(Document("@orders"), CompleteEvent())] == [
        "@src/shop/orders.py"
    ]


def test_shortest_of_equal_matches_comes_first():
    assert fuzzy("v2user", ["a/v20/user.py", "b/v2/user.py"]) == ["b/v2/user.py", "a/v20/user.py"]


def test_search_of_a_name_that_nearly_matches_in_countless_ways_ends():
    assert fuzzy("a" * 30 + "b", ["a" * 250]) == []


@pytest.mark.parametrize(
    "message", ["@src/shop/orders.py", "See (@src/shop/orders.py).", "@src/shop/orders.py, @src/shop/orders.py!"]
)
def test_named_text_file_is_attached_once_as_read_would_show_it(attachments, message):
    (part,) = attachments.take(message)
    assert part.text == "[The content of src/shop/orders.py]\n     1\tText of orders.py\n[End of src/shop/orders.py]"


@pytest.mark.parametrize(
    "message", ["@dataclass", "ann@.env", "@src", "@", "@\0", "@~\0", "@" + "x" * 5000, "@~nobody-here/x"]
)
def test_word_that_names_no_file_is_only_text(attachments, message):
    assert attachments.take(message) == attachments.rows(message) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_named_file_reads_the_same_however_it_was_saved(attachments, folder, encoding):
    (folder / "a b.txt").write_bytes("Zoë\r\nAnn\r\n".encode(encoding))
    assert "a b.txt]\n     1\tZoë\n     2\tAnn\n[End" in attachments.take('@"a b.txt"')[0].text


def test_picture_is_an_image_and_what_cannot_be_shown_whole_is_uploaded(attachments, folder):
    for name, data in {"a.png": b"P", "a.pdf": b"%PDF", "a.db": b"SQLite format 3\0", "log": b"x\n" * 3000}.items():
        (folder / name).write_bytes(data)
    (folder.parent / "log").write_bytes(b"x\n" * 3000)
    *others, own_log = attachments.take("@a.png @a.pdf @a.db @../log @log")
    assert others == [Image(b"P", "a.png"), folder / "a.pdf", folder / "a.db", folder / "../log"]
    assert "Go on with offset 2001" in own_log.text


def test_link_out_of_the_workspace_is_refused_and_nothing_attached_is_lost(attachments, folder):
    (folder / "notes").symlink_to("../secret")
    attachments.add(".env")
    for attach in (lambda: attachments.take("@notes"), lambda: attachments.add("notes")):
        with pytest.raises(UsageError, match="is a link out of the workspace"):
            attach()
    assert attachments.take("@../secret", outside=False) == [folder / ".env"]
    assert "hunter2" in attachments.take("@../secret")[0].text


def test_long_paste_is_folded_and_comes_back_whole():
    pastes, log = Pastes(), "line\r" * 50
    assert pastes.fold("two\rlines") == "two\nlines"
    line = f"{pastes.fold(log)} and {pastes.fold('[Paste 1: 50 lines]' * 50)} and [Paste 9: 1 lines]"
    assert line == "[Paste 1: 50 lines] and [Paste 2: 950 characters] and [Paste 9: 1 lines]"
    assert pastes.unfold(line) == "line\n" * 50 + f" and {'[Paste 1: 50 lines]' * 50} and [Paste 9: 1 lines]"


def test_marker_that_an_edit_has_cut_is_noticed():
    pastes = Pastes()
    marker = pastes.fold("line\n" * 50)
    assert pastes.are_whole(f"See {marker}{marker}, and [a list]")
    for at in range(1, len(marker)):
        assert not pastes.are_whole(f"{marker[:at]}x{marker[at:]}")
    for at in range(len(marker)):
        assert not pastes.are_whole(marker[:at] + marker[at + 1 :])


@pytest.mark.slow
async def test_message_is_written_with_files_a_paste_new_lines_and_a_skill(rig, terminal):
    (rig.workspace / "src").mkdir()
    (rig.workspace / "src/refunds.py").write_text("LIMIT = 100\n")
    Picture.new("RGB", (8, 8)).save(rig.workspace / "shot.png")
    (skill := rig.workspace / ".agents/skills/review/SKILL.md").parent.mkdir(parents=True)
    skill.write_text("---\ndescription: Reviews a change\n---\nLook for faults in $ARGUMENTS\n")
    rig.provider.script = lambda seen: Say(f"Reply {seen.turn}")
    screen = terminal(100)
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("/help")

    screen.type("Compare @rfds")
    await screen.shows(" src/refunds.py")
    screen.press("Tab")
    await screen.shows("+ src/refunds.py goes with")
    screen.press("C-j")
    screen.enter("with @shot.png.")
    await screen.shows("Reply 0")
    (message,) = await rig.items("input")
    assert message.typed == "Compare @src/refunds.py\nwith @shot.png.\n[Image: shot.png]"
    assert (await rig.client.status(rig.session)).title == " ".join(message.typed.split())
    assert "LIMIT = 100" in rig.provider.requests[0].text
    assert [image.name for image in message.images] == ["shot.png"]
    assert not (rig.workspace / "uploads").exists()

    hidden = "!touch ran\n@src/refunds.py\n" + "row\n" * 60 + "last"
    screen.paste("dropped\n" * 9)
    await screen.shows("[Paste 1: 9 lines]")
    screen.press("BSpace")
    screen.paste(hidden)
    await screen.shows("> [Paste 2: 63 lines]")
    screen.press("C-w")
    screen.press("Enter")
    await screen.shows("marker is cut")
    screen.press("C-_")
    screen.press("Enter")
    assert "more characters" in await screen.shows("Reply 1")
    assert rig.provider.requests[1].new[-1].text == hidden
    assert not (rig.workspace / "ran").exists()

    screen.type("/rev")
    await until(lambda: re.search("/review +Reviews a change", screen.screen()))
    screen.enter("iew the limit")
    assert "Look for faults" not in await screen.shows("Reply 2")
    assert "Look for faults in the limit" in rig.provider.requests[2].new[-1].text

    screen.type("Quickly @rfds\t and @s\t\r")
    await screen.shows("Reply 3")
    assert rig.provider.requests[3].new[-1].text.startswith("Quickly @src/refunds.py and @src/")


@pytest.mark.slow
async def test_output_and_files_outlast_a_message_that_is_not_sent_and_an_answer_promises_no_file(rig, terminal):
    for name in ("broken.png", "data.bin"):
        (rig.workspace / name).write_text("No picture")
    rig.provider.script = [Say(calls=[Call("AskUser", {"question": "Which?"})])]
    screen = terminal(100)
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("/help")
    screen.enter("!echo built-$((6 * 7))")
    await screen.shows("[exit code 0]")
    screen.enter("/attach data.bin")
    screen.enter("See @broken.png")
    await screen.shows("Not sent: See @broken.png")
    screen.enter("See this")
    await screen.shows("answer>")
    (message,) = await rig.items("input")
    assert "built-42" in message.text and [file.name for file in message.files] == ["data.bin"]

    screen.type("In @broken.png there")
    assert "goes with" not in await screen.shows("png there")
    screen.press("C-a")
    screen.type("/say ")
    await screen.shows("+ broken.png goes with")
