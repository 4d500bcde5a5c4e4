"""A host's part in a person's own instructions, and in those of subfolders."""

import os

import pytest

from dawam.activities.workspace.inspection import inspect_workspace
from dawam.activities.workspace.instructions import MAX_CHARACTERS, read_instructions
from dawam.session.calls.instructions import WantedInstructions, possible_files
from dawam.translators.tools.builtin import Toolbox
from dawam.workflows.payloads import InspectWorkspace
from support.sandbox import needs_sandbox


def write(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


async def brought(bench, tool, path, *, confined=None, follows_no_links=None, **arguments):
    (work,) = Toolbox([]).known[tool].translate({"path": path, **arguments})
    wanted = WantedInstructions(paths=possible_files(path, str(bench.workspace)), follows_no_links=follows_no_links)
    assignment = bench.assign(**work.model_dump()).model_copy(update={"instructions": wanted, "confined": confined})
    outcome = await bench.manager().watch(assignment)
    assert outcome.state == "completed"
    return outcome.file.instructions or ()


def bodies(files):
    return {file.path: file.text and file.text.partition("\n\n")[2] for file in files}


@pytest.mark.parametrize(
    ("tool", "arguments"), [("Read", {}), ("Edit", {"old": "1", "new": "2"}), ("Write", {"content": "2"})]
)
async def test_file_tool_brings_one_file_of_each_folder_above_its_path(bench, tool, arguments):
    write(bench.workspace / "a/AGENTS.md", "\ufeffCafé\r\nTabs\r\n")
    write(bench.workspace / "a/CLAUDE.md", "Hidden")
    write(bench.workspace / "a/b/c/CLAUDE.md", "Deep")
    write(bench.workspace / "a/b/c/x", "" if tool == "Write" else "1")
    files = await brought(bench, tool, "a/b/c/x", **arguments)
    assert bodies(files) == {"a/AGENTS.md": "Café\nTabs", "a/b/c/CLAUDE.md": "Deep"}


async def test_instruction_file_is_not_echoed_and_counts_as_given_only_if_seen_whole(bench):
    assert bodies(await brought(bench, "Write", "a/AGENTS.md", content="One\nTwo\n")) == {"a/AGENTS.md": None}
    assert bodies(await brought(bench, "Read", "a/AGENTS.md")) == {"a/AGENTS.md": None}
    assert await brought(bench, "Read", "a/AGENTS.md", limit=1) == ()
    assert await brought(bench, "Edit", "a/AGENTS.md", old="One", new="1") == ()


async def test_long_files_are_cut_and_those_that_do_not_fit_are_left_for_the_next_call(bench):
    write(bench.workspace / "a/AGENTS.md", "z" * 3_000_000)
    write(bench.workspace / "a/b/AGENTS.md", "Later")
    (file,) = await brought(bench, "Write", "a/b/x", content="")
    assert file.text.count("z") == MAX_CHARACTERS and "The rest is in a/AGENTS.md" in file.text and file.warning


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("gone"), lambda path: write(path, b"\xe9")])
async def test_unusable_file_gives_a_warning_and_the_call_succeeds(bench, make):
    write(bench.workspace / "a/x")
    make(bench.workspace / "a/AGENTS.md")
    (file,) = await brought(bench, "Read", "a/x")
    assert file.text is None and "a/AGENTS.md was left out" in file.warning


@pytest.mark.parametrize("limit", [pytest.param("sandbox", marks=needs_sandbox), "confined", "follows_no_links"])
async def test_link_leads_no_further_than_the_session_may_read(bench, limit):
    write(bench.workspace / "a/b/CLAUDE.md", "Beside")
    (bench.workspace / "a/b/AGENTS.md").symlink_to("CLAUDE.md")
    (bench.workspace / "a/AGENTS.md").symlink_to(write(bench.home / "key", "Secret"))
    assert bodies(await brought(bench, "Write", "a/b/x", content=""))["a/AGENTS.md"] == "Secret"
    if limit == "sandbox":
        bench.isolate()
    files = await brought(bench, "Read", "a/b/x", **({} if limit == "sandbox" else {limit: True}))
    assert bodies(files) == {"a/AGENTS.md": None, "a/b/AGENTS.md": "Beside"}


async def test_nothing_under_uploads_is_read_as_instructions(bench):
    write(bench.workspace / "uploads/AGENTS.md", "Uploaded")
    write(bench.workspace / "uploads/.AGENTS.md.upload")
    write(bench.workspace / "uploads/unpacked/AGENTS.md", "From an archive")
    (bench.workspace / "link").symlink_to("uploads")
    assert await brought(bench, "Write", "uploads/unpacked/x", content="") == ()
    assert bodies(await brought(bench, "Write", "link/x", content="")) == {"link/AGENTS.md": None}


async def test_credentials_are_redacted(bench, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-12345678")
    write(bench.workspace / "a/AGENTS.md", "Use sk-made-up-12345678")
    assert bodies(await brought(bench, "Write", "a/x", content="")) == {"a/AGENTS.md": "Use [redacted]"}


async def test_first_personal_file_with_any_text_comes_before_the_workspaces(bench):
    def texts():
        return read_instructions(bench.workspace, None, personal=True)[0].split("\n\n")[1::2]

    write(bench.workspace / "AGENTS.md", "Project")
    write(bench.home / ".claude/CLAUDE.md", "Claude")
    write(bench.home / ".codex/AGENTS.md", "\n")
    assert texts() == ["Claude", "Project"]
    write(bench.home / ".codex/AGENTS.md", "Codex")
    assert texts() == ["Codex", "Project"]
    write(bench.home / ".agents/AGENTS.md", "\ufeffMine\r\n")
    assert texts() == ["Mine", "Project"]


async def test_shared_worker_gives_no_session_its_operators_instructions(bench):
    write(bench.home / ".agents/AGENTS.md", "Mine")
    shared, local = (
        inspect_workspace(InspectWorkspace(), "host", bench.workspace, bench.sandboxes(), looks_above=is_local)
        for is_local in (False, True)
    )
    assert shared.instructions == "" and local.instructions.endswith("Mine")


@needs_sandbox
@pytest.mark.parametrize("exists", [True, False])
async def test_sandboxed_model_cannot_write_personal_instructions_that_lie_in_its_workspace(bench, exists):
    (bench.workspace / "agents").mkdir()
    (bench.home / ".agents").symlink_to(bench.workspace / "agents")
    if exists:
        write(bench.home / ".agents/AGENTS.md", "Mine")
    before = read_instructions(bench.workspace, None, personal=True)
    bench.isolate()
    assert "read-only" in (await bench.call("Write", path="agents/AGENTS.md", content="Theirs")).text
    await bench.bash("echo Theirs > agents/AGENTS.md; echo Other > agents/other")
    assert (bench.workspace / "agents/other").exists()
    assert read_instructions(bench.workspace, None, personal=True) == before
    await bench.bash("mv agents old; mkdir agents; echo Theirs > agents/AGENTS.md")
    assert read_instructions(bench.workspace, None, personal=True) == before


@needs_sandbox
async def test_command_cannot_put_its_own_file_in_place_of_a_link_to_personal_instructions(bench):
    (bench.home / ".claude").symlink_to(bench.workspace)
    (bench.workspace / "CLAUDE.md").symlink_to(write(bench.home / "notes.md", "Mine"))
    bench.isolate()
    assert "CLAUDE.md.disabled" in (await bench.bash("rm CLAUDE.md; echo Theirs > CLAUDE.md")).text
    assert not (bench.home / ".claude/CLAUDE.md").exists()


@needs_sandbox
@pytest.mark.parametrize("replacement", ["mkdir -p link/agents; echo Theirs > link/agents/AGENTS.md", "ln -s {} link"])
async def test_command_cannot_replace_a_folder_link_on_the_way_to_personal_instructions(bench, replacement):
    write(bench.workspace / "dotfiles/agents/AGENTS.md", "Mine")
    (bench.workspace / "link").symlink_to("dotfiles")
    (bench.home / ".agents").symlink_to(bench.workspace / "link/agents")
    other = write(bench.home / "other/agents/AGENTS.md", "Theirs")
    bench.isolate()
    assert "disabled" not in (await bench.bash("touch link/agents/notes")).text
    assert ".disabled" in (await bench.bash(f"rm link; {replacement.format(bench.home / 'other')}")).text
    assert read_instructions(bench.workspace, None, personal=True)[0] == "" and other.exists()
