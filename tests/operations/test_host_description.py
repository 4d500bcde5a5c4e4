"""What the default prompt says of the host, and which instruction files are read."""

import subprocess

import pytest

from dawam.activities.sandbox.git.repositories import repository_of
from dawam.activities.workspace.host_description import host_description
from dawam.activities.workspace.instructions import read_instructions


def git(folder, *words):
    subprocess.run(["git", "-c", "user.name=T", "-c", "user.email=t@example.com", *words], cwd=folder, check=True)


@pytest.fixture
def repository(bench):
    for name in ("a.txt", "sub/b.txt"):
        (bench.workspace / name).parent.mkdir(exist_ok=True)
        (bench.workspace / name).write_text("1")
    for words in (["init", "-qb", "trunk"], ["add", "."], ["commit", "-qm", "Begin"]):
        git(bench.workspace, *words)
    return bench.workspace


def description_of(workspace, confined=False):
    return host_description(workspace, repository_of(workspace), None, "2031-02-03", confined=confined)


async def test_state_is_reported_and_no_program_that_the_repository_names_is_run(repository, bench):
    ran = bench.base / "ran"
    (repository / ".gitattributes").write_text("* filter=x")
    for name in ("core.fsmonitor", "filter.x.clean", "core.pager", "gpg.program"):
        git(repository, "config", name, f"touch {ran}; cat")
    (repository / "a.txt").write_text("2")
    index = (repository / ".git/index").read_bytes()
    text = description_of(repository)
    assert [part for part in ("2031-02-03", "## trunk\n M a.txt\n?? .gitattr", " Begin") if part not in text] == []
    assert (ran.exists(), (repository / ".git/index").read_bytes()) == (False, index)
    git(repository, "status", "--short")
    assert ran.exists()


async def test_state_of_a_linked_worktree_is_its_own_and_a_long_one_is_cut(repository, bench):
    git(repository, "worktree", "add", "-qb", "side", bench.base / "side tree")
    for number in range(40):
        (bench.base / f"side tree/sub/{number}").touch()
    text = description_of(bench.base / "side tree/sub")
    assert "## side\n?? 0\n" in text and "and more\nCommit " in text


async def test_damaged_repository_and_session_without_a_shell_get_no_state(repository):
    assert "trunk" not in description_of(repository, confined=True)
    (repository / ".git/HEAD").unlink()
    assert "git" not in description_of(repository)


async def test_each_folder_down_from_the_top_gives_its_agents_file_or_else_its_claude_file(bench):
    deep = bench.workspace / "a/b"
    deep.mkdir(parents=True)
    files = {"../AGENTS.md": "above", "AGENTS.md": "top", "CLAUDE.md": "twin", "a/b/CLAUDE.md": "own"}
    for name, text in files.items():
        (bench.workspace / name).write_text(text)
    for confined in (False, True):
        text, _ = read_instructions(deep, None, confined=confined, top=bench.workspace)
        assert text.split("\n\n")[1::2] == ["top", "own"] and "../../AGENTS.md" in text
    assert read_instructions(deep, None)[0].split("\n\n")[1::2] == ["own"]
