"""When Write may replace a file: what the session remembers of reads, against real files."""

import os
import time

import pytest

from dawam.session.calls.files_read import FilesRead
from dawam.translators.tools.builtin import Toolbox

TRANSLATORS = Toolbox([]).known
LONG = "".join(f"line {number}\n" for number in range(1, 6001))


class Model:
    """Makes one call a turn, in a session that begins with its first."""

    def __init__(self, bench):
        self.bench, self.files, self.turn = bench, FilesRead(), 0

    async def call(self, tool, path="a", *, same_response=False, is_cut=False, **arguments):
        self.files, self.turn = self.files.opened(time.time()), self.turn + (not same_response)
        (work,) = TRANSLATORS[tool].translate({"path": path, **arguments})
        files = work.file and self.files.for_change(work.file, self.turn)
        assignment = self.bench.assign(**work.model_dump()).model_copy(update={"files": files})
        outcome = await self.bench.manager().watch(assignment)
        if outcome.file:
            self.files = self.files.after(outcome.file, made_in=self.turn, shown_in=self.turn + 1, is_cut=is_cut)
        return outcome

    async def write(self, path="a", **options):
        """The error, if there is one."""
        return (await self.call("Write", path, content="model\n", **options)).error

    async def save(self, file, text):
        """As a user would, on a disk whose clock may move in steps."""
        await self.bench.until(lambda: file.write_text(text) and file.stat().st_ctime > self.files.since)


@pytest.fixture
def model(bench):
    return Model(bench)


@pytest.fixture
def file(bench):
    (file := bench.workspace / "a").write_text("first\n")
    return file


@pytest.mark.parametrize("other", ["./a", "../workspace/a", "symlink", "hard", "folder/a"])
async def test_file_is_one_under_any_of_its_names(bench, model, file, other):
    (bench.workspace / "symlink").symlink_to("a")
    (bench.workspace / "hard").hardlink_to(file)
    (bench.workspace / "folder").symlink_to(".")
    await model.call("Read")
    file.write_text("user\n")
    assert "has changed" in await model.write(other)
    await model.call("Read", other)
    for number in range(5):
        await model.write(f"new{number}")
    assert (await model.write(other), await model.write(), file.read_text()) == (None, None, "model\n")


async def test_own_edit_keeps_a_file_known_unless_the_user_changed_it_first(model, file):
    await model.call("Read")
    await model.call("Edit", old="first", new="second")
    assert await model.write(same_response=True) is None
    file.write_text("model\n" + "\n" * 9 + "user\n")
    assert (await model.call("Edit", old="model", new="third")).error is None
    assert ("had not been read" in await model.write(), file.read_text().endswith("user\n")) == (True, True)


async def test_read_and_edit_in_the_response_of_a_write_do_not_count_for_it(model, file):
    await model.call("Read")
    file.write_text("first\nuser\n")
    await model.call("Read")
    await model.call("Edit", old="first", new="second", same_response=True)
    assert "had not been read" in await model.write(same_response=True)
    assert await model.write() is None


async def test_file_that_was_deleted_comes_back_only_once_the_model_knows(bench, model):
    await model.write("folder/a")
    (bench.workspace / "folder").rename(bench.home / "moved")
    assert ("deleted or moved" in await model.write("folder/a"), list(bench.workspace.iterdir())) == (True, [])
    assert await model.write("folder/a") is None
    (bench.workspace / "folder/a").unlink()
    await model.call("Read", "folder/a")
    assert await model.write("folder/a") is None


async def test_unread_file_is_replaced_only_if_it_is_untouched_and_the_log_can_keep_it(bench, model, file):
    (long := bench.workspace / "long").write_text(LONG)
    assert (await model.call("Write", content="model")).file.replaced == "first\n"
    assert file.read_text() == "model"
    await model.save(made := bench.workspace / "made", "user\n")
    os.utime(made, (0, 0))
    (bench.workspace / "empty").touch()
    assert ("during this session" in await model.write("made"), made.read_text()) == (True, "user\n")
    assert ("it is long" in await model.write("long"), long.read_text()) == (True, LONG)
    assert await model.write("empty") is None


async def test_pages_add_up_to_a_whole_read_only_while_the_file_stays_the_same(model, file):
    file.write_text(LONG)
    await model.call("Read")
    await model.call("Read", offset=4001)
    assert "lines 2001 to 4000" in await model.write()
    file.write_text("L" + LONG[1:])
    await model.call("Read", offset=2001)
    assert "lines 1 to 2000, 4001 to 6000" in await model.write()
    await model.call("Read")
    await model.call("Read", offset=4001)
    assert await model.write() is None


async def test_line_that_was_cut_must_be_read_alone(model, file):
    file.write_text(f"short\n{'x' * 3000}end\n")
    await model.call("Read")
    assert "not all of lines 2." in await model.write()
    assert (await model.call("Read", offset=2, limit=1)).output.endswith("end")
    assert await model.write() is None


async def test_read_whose_result_was_shortened_does_not_count(model, file):
    await model.call("Read", is_cut=True)
    assert "fewer lines" in await model.write()


async def test_file_that_is_just_what_the_model_wrote_gets_exactly_the_next_text(bench, model):
    await model.call("Write", content="\ufeffone\r\ntwo")
    await model.write()
    assert (bench.workspace / "a").read_bytes() == b"model\n"


async def test_file_that_was_read_keeps_its_form_through_several_writes(model, file):
    file.write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    await model.call("Read")
    for word in ("2", "3"):
        assert "ends without a newline" in (await model.call("Write", content=f"one\n{word}\n")).output
    assert file.read_bytes() == b"\xef\xbb\xbfone\r\n3"
