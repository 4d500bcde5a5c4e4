"""The diff that an approver of an Edit or Write is shown."""

import pytest

from dawam.activities.operations.files import Bounds
from dawam.activities.operations.preview import MAX_CHARACTERS, preview
from dawam.session.operations import Operation
from dawam.translators.builtin import Toolbox
from support.sandbox import needs_sandbox


def previewed(bench, tool, bounds=None, **arguments):
    (work,) = Toolbox([]).known[tool].translate(arguments)
    return preview(Operation(id="1", **work.model_dump()), bench.workspace, bounds or Bounds())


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


@needs_sandbox
def test_diff_shows_nothing_that_the_sandbox_hides(bench):
    bench.isolate()
    (bench.home / "key").write_text("private\n")
    (bench.workspace / "link").symlink_to(bench.home / "key")
    for path in (str(bench.home / "key"), "link"):
        diff = previewed(bench, "Write", Bounds(sandbox=bench.sandbox()), path=path, content="x\n")
        assert "private" not in diff.text
