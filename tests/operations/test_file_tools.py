"""Read, Edit and Write, on real files."""

import asyncio
import json
import os

import pytest

from dawam.activities.tools.files.access import MAX_TEXT_FILE_BYTES
from dawam.translators.base import InvalidCallError

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def file(bench):
    return bench.workspace / "a.txt"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\nb\nc\n", "b\n", "x\ny\n", b"a\nx\ny\nc\n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\nc\r\n", "\nb\n", "\n", b"a\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
        (b"a\r\nb", "b", "x\ny", b"a\r\nx\r\ny"),
        (b"a\r\nb\nc\r\n", "b", "x\ny", b"a\r\nx\ny\nc\r\n"),
        (b"a\nb\r\nc\n", "b", "x\ny", b"a\nx\r\ny\r\nc\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "a\nB\nc", b"a\r\nB\nc\r\n"),
        (b"a\rb\rc\r", "a\nb", "x\ny\nz", b"x\ry\rz\rc\r"),
        (b"a\r\r\nb\r\r\nc\r\r\n", "b\nc", "x\ny\nz", b"a\r\r\nx\r\r\ny\r\r\nz\r\r\n"),
        (b"a\rb\nc\n", "b", "x\ny", b"a\rx\ny\nc\n"),
        (b"a\r\nb\r\n", "a\r\nb\r\n", "a\nb\n", b"a\nb\n"),
        ("表 a\\b".encode("shift_jis"), "a\\", "a/", "表 a/b".encode("shift_jis")),
        (BOM + "é = 1".encode(), "é", "ü", BOM + "ü = 1".encode()),
        ("# café\nx = 1\n".encode("latin-1"), "x = 1", "x = 2", "# café\nx = 2\n".encode("latin-1")),
        (b"a.*b \\1\n", ".*b \\1", "\\g<0>$&", b"a\\g<0>$&\n"),
    ],
)
async def test_edit_keeps_all_that_it_does_not_replace(bench, file, before, old, new, after):
    file.write_bytes(before)
    file.chmod(0o751)
    result = await bench.call("Edit", path="a.txt", old=old, new=new)
    assert (result.is_error, file.read_bytes(), file.stat().st_mode & 0o777) == (False, after, 0o751)
    assert list(bench.workspace.iterdir()) == [file]


@pytest.mark.parametrize(
    ("before", "old", "new", "message"),
    [
        (b"x\ny\nx\n", "x", "z", "2 places, at lines 1, 3"),
        (b"aaa", "aa", "z", "2 places"),
        (b"def f():\n\treturn 1\n", "def f():\n    return 1", "z", "tabs:\n     1\tdef f():\n     2\t\treturn 1"),
        (b"a\ntotal = price * count\n", "total = price * amount", "z", "closest is:\n     2\ttotal = price * count"),
        (b"a\n", "nothing like it", "z", "Read the file"),
        ("café x".encode("latin-1"), "x", "é", "mix two encodings"),
        ("x".encode("utf-16"), "x", "y", "UTF-16"),
    ],
)  # fmt: skip
async def test_edit_that_cannot_be_made_says_how_to_fix_it_and_changes_nothing(bench, file, before, old, new, message):
    file.write_bytes(before)
    result = await bench.call("Edit", path="a.txt", old=old, new=new)
    assert (result.is_error, file.read_bytes()) == (True, before)
    assert message in result.text


async def test_edit_of_every_match_gives_a_diff_with_the_files_own_line_numbers(bench, file):
    file.write_text("".join("x\n" if number in (50, 90) else f"{number}\n" for number in range(1, 101)))
    result = await bench.call("Edit", path=str(file), old="x", new="y", all=True)
    assert result.text.split("\n")[:9] == [
        f"Edited {file} in 2 places", "@@ -48,5 +48,5 @@", " 48", " 49", "-x", "+y", " 51", " 52", "@@ -88,5 +88,5 @@",
    ]  # fmt: skip


@pytest.mark.parametrize(("head", "tail"), [(0, 400), (250, 400), (296, 0), (400, 0), (5000, 5000)])
async def test_diff_of_a_long_line_shows_where_it_changes(bench, file, head, tail):
    file.write_text(f"{'x' * head}<old>{'y' * tail}\n")
    gone, come = (await bench.call("Edit", path="a.txt", old="<old>", new="<new>")).text.split("\n")[-2:]
    assert "<old>" in gone and "<new>" in come and len(come) <= 301


async def test_edits_of_one_file_from_many_sessions_all_land(bench, file):
    file.write_text("".join(f"<{number}>" for number in range(12)))
    await asyncio.gather(*(bench.call("Edit", f"s{n}", path="a.txt", old=f"<{n}>", new="!") for n in range(12)))
    assert file.read_text() == "!" * 12


async def test_failed_write_leaves_the_old_file_whole(bench, file, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    file.write_text("old")
    monkeypatch.setattr("dawam.activities.tools.files.saving.os.fchmod", full_disk)
    assert "No space left" in (await bench.call("Write", path="a.txt", content="new")).text
    assert (file.read_text(), list(bench.workspace.iterdir())) == ("old", [file])


async def test_write_makes_folders_and_goes_through_a_link(bench, file):
    assert (await bench.call("Write", path="d/e/f", content="1\r\n2\r\n")).text == "Created d/e/f with 2 lines"
    file.symlink_to("d/e/f")
    await bench.call("Write", path="a.txt", content="3\n")
    assert (file.is_symlink(), (bench.workspace / "d/e/f").read_bytes()) == (True, b"3\r\n")


@pytest.mark.parametrize(
    ("tool", "path", "message"),
    [
        ("Read", "gone", "No such file"),
        ("Edit", "gone/too", "No such file"),
        ("Read", ".", "not a regular file"),
        ("Write", ".", "not a regular file"),
        ("Write", "new/", "folder"),
        ("Read", "fifo", "not a regular file"),
        ("Write", "fifo", "not a regular file"),
        ("Write", "large/inside", "Not a directory"),
        ("Read", "large", "larger than"),
        ("Write", "loop", "not a regular file"),
    ],
)
async def test_path_that_is_no_text_file_is_an_error(bench, tool, path, message):
    os.mkfifo(bench.workspace / "fifo")
    (bench.workspace / "loop").symlink_to("loop")
    with (bench.workspace / "large").open("wb") as large:
        large.truncate(MAX_TEXT_FILE_BYTES + 1)
    more = {"Read": {}, "Edit": {"old": "a", "new": "b"}, "Write": {"content": "a"}}[tool]
    result = await bench.call(tool, path=path, **more)
    assert result.is_error and message in result.text
    assert len(list(bench.workspace.iterdir())) == 3


@pytest.mark.parametrize("arguments", [{"old": "", "new": "a"}, {"old": "a", "new": "a"}, {"old": "a", "new": "\0"}])
async def test_edit_that_makes_no_sense_is_not_run(bench, arguments):
    with pytest.raises(InvalidCallError):
        await bench.call("Edit", path="a.txt", **arguments)


async def test_read_numbers_the_lines_and_says_where_to_go_on(bench, file):
    file.write_bytes(BOM + b"one\r\ntwo\x0c\r\n" + b"x" * 5000 + b"\n" + b"more\n" * 3000)
    first = await bench.call("Read", path="a.txt", limit=2)
    assert first.text == "     1\tone\n     2\ttwo\x0c\n[Lines 1 to 2 of 3003. Go on with offset 3]"
    rest = (await bench.call("Read", path="a.txt", offset=3)).text
    assert "x[3000 more characters]" in rest and rest.endswith("Go on with offset 2003]")
    assert "ends at line 3003" in (await bench.call("Read", path="a.txt", offset=4000)).text


async def test_session_with_no_shell_keeps_to_its_workspace_wherever_a_link_leads(bench):
    (bench.home / "secret").write_text("a")
    (bench.workspace / "link").symlink_to(bench.home)
    for path in ("link/secret", "../home/secret", "~/secret", "link/new/file"):
        for tool, more in {"Read": {}, "Edit": {"old": "a", "new": "b"}, "Write": {"content": "b"}}.items():
            assert "outside the session's workspace" in (await bench.call(tool, confined=True, path=path, **more)).text
    assert [(path.name, path.read_text()) for path in bench.home.iterdir()] == [("secret", "a")]


@pytest.mark.parametrize(
    ("before", "message"),
    [("name = café\n".encode("latin-1"), "not UTF-8"), (b"KEY=sesame-open-up-1234\n", "credential")],
)
async def test_what_a_read_hid_is_not_lost_by_writing_its_text_back(bench, file, monkeypatch, before, message):
    monkeypatch.setenv("A_TOKEN", "sesame-open-up-1234")
    file.write_bytes(before)
    line = (await bench.call("Read", path="a.txt")).text.partition("\t")[2]
    written = await bench.call("Write", path="a.txt", content=f"{line}\nDEBUG=1\n")
    edited = await bench.call("Edit", path="a.txt", old=line, new=f"{line}\nDEBUG=1")
    assert (written.is_error, message in written.text, edited.is_error, file.read_bytes()) == (True, True, True, before)
    assert not (await bench.call("Write", path="new.txt", content=line)).is_error


@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        (BOM + b"a\r\nb\r\n", "a\nB\nc\n", BOM + b"a\r\nB\r\nc\r\n"),
        (BOM + b"a\n", "\ufeffb\n", BOM + b"b\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nB\nc\nd\n", b"a\r\nB\nc\r\nd\n"),
        (b"a\r\nb\nc\r\nd\n", "0\na\nb\nd\ne\n", b"0\r\na\r\nb\nd\ne\n"),
        (b"a\rb\r", "a\nB\n", b"a\rB\r"),
        (b"a\rb\r\nc\r\n", "a\rb\nC\n", b"a\rb\r\nC\r\n"),
        (b"a\rb\nc\n", "a\nb\nC\n", b"a\rb\nC\n"),
        (b"a\r\r\nb\r\r\n", "a\nB\n", b"a\r\r\nB\r\r\n"),
        (b"a\r\nb", "a\nB\n", b"a\r\nB"),
        (b"a\r\nb\r\n", "a\nB", b"a\r\nB\r\n"),
        (b"a\n", "a\r\n", b"a\r\n"),
        (b"a\n", "", b""),
    ],
)
async def test_write_keeps_what_a_read_does_not_show(bench, file, before, content, after):
    file.write_bytes(before)
    result = await bench.call("Write", path="a.txt", content=content)
    assert (result.is_error, file.read_bytes()) == (False, after)


@pytest.mark.parametrize(
    ("before", "tool", "arguments"),
    [
        ("café\n".encode("latin-1"), "Write", {"content": "café\n"}),
        (b"KEY=sesame-open-up-1234\n", "Write", {"content": "KEY=\n"}),
        (b"KEY=sesame-open-up-1234 # [redacted]\n", "Write", {"content": "KEY=[redacted] # [redacted]\n"}),
        (b"KEY=sesame-open-up-1234\nopen\n", "Edit", {"old": "open", "new": "shut", "all": True}),
    ],
)
async def test_change_that_drops_or_damages_what_a_read_hid_is_refused(
    bench, file, monkeypatch, before, tool, arguments
):
    monkeypatch.setenv("A_TOKEN", "sesame-open-up-1234")
    file.write_bytes(before)
    result = await bench.call(tool, path="a.txt", **arguments)
    assert (result.is_error, file.read_bytes()) == (True, before)


async def test_credential_is_hidden_though_a_line_is_cut_in_it_or_it_has_several(bench, file, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "sesame-open-up-1234")
    monkeypatch.setenv("A_KEY", "sesame-first\nsesame-second")
    rows = [
        "x" * 1990 + "sesame-open-up-1234",
        "x" * 290 + "sesame-open-up-1234",
        "old",
        "sesame-first",
        "sesame-second",
    ]
    file.write_text("\r\n".join(rows))
    read, edited = await bench.call("Read", path="a.txt"), await bench.call("Edit", path="a.txt", old="old", new="new")
    assert ("old" in read.text, "+new" in edited.text, "sesame" in read.text + edited.text) == (True, True, False)


@pytest.mark.parametrize(
    ("encoding", "text", "old"),
    [
        ("shift_jis", "表 C:\\a", "\\"),
        ("shift_jis", "ポ a|b", "|"),
        ("shift_jis", "ア A", "A"),
        ("gbk", "乗 C:\\a", "\\"),
        ("gb18030", "\x80 10", "0"),
        ("big5", "功 C:\\a", "\\"),
        ("cp949", "갂 A", "A"),
        ("iso2022_jp", "あ $1", "$"),
    ],
)
async def test_edit_never_replaces_half_of_a_character(bench, file, encoding, text, old):
    file.write_bytes(before := text.encode(encoding))
    result = await bench.call("Edit", path="a.txt", old=old, new="/", all=True)
    assert (result.is_error, "of a character" in result.text, file.read_bytes()) == (True, True, before)


LOOK_ALIKES = [
    ("9.41\u202fAM", "9.41 AM", "U+202F NARROW NO-BREAK SPACE where the call has U+0020 SPACE"),
    ("a b", "a\u00a0b", "U+0020 SPACE where the call has U+00A0"),
    ("cafe\u0301", "caf\u00e9", "U+0301 COMBINING ACUTE ACCENT"),
    ("\ud55c", "\u1112\u1161\u11ab", "U+D55C"),
    ("Jo\u2019s \u201cplan\u201d", 'Jo\'s "plan"', "U+2019"),
    ("1\u20132", "1-2", "U+2013 EN DASH"),
    ("a\u200bb", "ab", "U+200B"),
]


@pytest.mark.parametrize(("real", "typed", "message"), LOOK_ALIKES)
@pytest.mark.parametrize("path", ["{}.txt", "{0}/{0}.txt"])
async def test_path_that_only_looks_the_same_is_named_and_not_followed(bench, path, real, typed, message):
    (file := bench.workspace / path.format(real)).parent.mkdir(exist_ok=True)
    file.write_text("private")
    calls = {"Read": {}, "ViewImage": {}, "Edit": {"old": "p", "new": "b"}, "Write": {"content": "b"}}
    for tool, more in calls.items():
        result = await bench.call(tool, path=path.format(typed), **more)
        assert (result.is_error, message in result.text, "private" in result.text) == (True, True, False)
        assert json.loads(result.text.partition("in JSON ")[2]) == path.format(real)
    assert (file.read_text(), len(list(bench.workspace.iterdir()))) == ("private", 1)


async def test_look_alike_that_the_session_may_not_reach_is_not_named(bench):
    (bench.home / "a").write_text("private")
    (bench.workspace / "a\u00a0b").symlink_to(bench.home / "a")
    assert "No such file" in (await bench.call("Read", confined=True, path="a b")).text


@pytest.mark.parametrize(("real", "typed", "message"), LOOK_ALIKES)
async def test_old_that_only_looks_the_same_is_named_with_the_text_to_copy(bench, file, real, typed, message):
    file.write_text(f"one\ne\u0301 = {real}\r\nend {real} here\n")
    result = await bench.call("Edit", path="a.txt", old=f"= {typed}\nend {typed}", new="!")
    assert (result.is_error, "line 2" in result.text, message in result.text) == (True, True, True)
    await bench.call("Edit", path="a.txt", old=json.loads(result.text.partition("In JSON it is ")[2]), new="!")
    assert file.read_text() == "one\ne\u0301 ! here\n"
