"""The diff that an approver of an Edit or Write is shown."""

import pytest

from dawam.activities.credentials import Credentials
from dawam.activities.tools.files.access import FileScope
from dawam.activities.tools.files.preview import MAX_CHARACTERS, preview
from dawam.session.calls.files_read import FilesRead
from dawam.translators.tools.builtin import Toolbox
from support.sandbox import needs_sandbox


def previewed(bench, tool, scope=None, files=None, **arguments):
    (work,) = Toolbox([]).known[tool].translate(arguments)
    assignment = bench.assign(**work.model_dump()).model_copy(update={"files": files})
    return preview(assignment, scope or FileScope(), Credentials())


def changes(diff):
    return [line for line in diff.text.splitlines()[2:] if line[0] in "+-"]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("Edit", {"old": "two", "new": "2"}, ["-two", "+2"]),
        ("Edit", {"old": "e", "new": "E", "all": True}, ["-one", "+onE", "-three", "+thrEE"]),
        ("Write", {"content": "one\n"}, ["-two", "-three"]),
    ],
)
def test_diff_shows_what_goes_and_what_comes_and_changes_nothing(bench, tool, arguments, expected):
    (file := bench.workspace / "a").write_text("one\ntwo\nthree\n")
    diff = previewed(bench, tool, path="a", **arguments)
    assert (diff.state, changes(diff), file.read_text()) == ("whole", expected, "one\ntwo\nthree\n")


def test_new_file_is_shown_as_new_and_is_not_made(bench):
    diff = previewed(bench, "Write", path="new/a", content="one\n")
    assert (diff.text.startswith("--- /dev/null"), changes(diff)) == (True, ["+one"])
    assert list(bench.workspace.iterdir()) == []


def test_diff_that_is_cut_or_cannot_be_made_is_not_called_whole(bench):
    (bench.workspace / "a").write_text("one\n")
    unmatched = previewed(bench, "Edit", path="a", old="two", new="2")
    long = previewed(bench, "Write", path="a", content=("x" * 99 + "\n") * 1000)
    assert (unmatched.state, long.state, len(long.text) < MAX_CHARACTERS + 100) == ("partial", "partial", True)


def test_diff_is_of_what_would_be_written_and_not_of_what_was_given(bench):
    (bench.workspace / "a").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert previewed(bench, "Write", path="a", content="one\n2\n").text.splitlines()[3:] == [" one", "-two", "+2"]


def test_diff_notes_what_its_lines_do_not_show(bench):
    (bench.workspace / "a").write_bytes(b"one\r\ntwo")
    (bench.workspace / "b").hardlink_to(bench.workspace / "a")
    assert "2 hard links" in previewed(bench, "Edit", path="a", old="one", new="1").text
    assert "from CRLF to LF" in previewed(bench, "Edit", path="a", old="\r\n", new="\n").text
    assert "final newline is added" in previewed(bench, "Edit", path="a", old="two", new="two\n").text


@pytest.mark.parametrize(
    ("path", "cause"), [("a b", "has not been read"), ("a\u00a0b", "looks the same"), ("latin", "not UTF-8")]
)
def test_call_that_would_be_refused_is_shown_as_such(bench, path, cause):
    (bench.workspace / "a b").write_text("one\n")
    (bench.workspace / "latin").write_bytes(b"caf\xe9\n")
    diff = previewed(bench, "Write", files=FilesRead(since=1), path=path, content="two\n")
    assert (diff.refused, cause in diff.text, "would be refused" in diff.text) == (True, True, True)


def test_file_that_only_the_preview_may_not_reach_is_not_called_refused(bench):
    diff = previewed(bench, "Write", FileScope(confined=True), path="../a", content="two\n")
    assert diff.text == "[No diff: it is outside the session's workspace]"


@needs_sandbox
def test_diff_shows_nothing_that_the_sandbox_hides(bench):
    bench.isolate()
    (bench.home / "key").write_text("private\n")
    (bench.workspace / "link").symlink_to(bench.home / "key")
    for path in (str(bench.home / "key"), "link"):
        diff = previewed(bench, "Write", FileScope(sandbox=bench.sandbox()), path=path, content="x\n")
        assert "private" not in diff.text
