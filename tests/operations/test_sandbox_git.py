"""Git works in the sandbox, and nothing that a command leaves makes the user's own git run a program."""

import asyncio
import os
import subprocess

import pytest

from dawam.activities.workspace.inspection import inspect_workspace
from dawam.session.calls.operations import Confinement
from dawam.workflows.payloads import InspectWorkspace
from support.sandbox import needs_sandbox

pytestmark = needs_sandbox
COMMIT = "echo $RANDOM > f && git add -A && git commit -qm Mend"


def git(folder, *arguments):
    """As the user runs it, outside the sandbox."""
    command = ["git", "-c", "protocol.file.allow=always", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()


def repository(folder):
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "-qb", "trunk")
    (folder / "README").write_text("Hello")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Begin")
    return folder


@pytest.fixture
def bench(bench):
    (bench.home / ".gitconfig").write_text(
        '[user]\nname = "Ann \\"A\\" Lée"\nemail = ann@example.com\n[http]\nextraHeader = "Authorization: tok-123"\n'
    )
    bench.workspace = repository(bench.home / "code/project")
    bench.mark = bench.base / "ran"
    bench.isolate()
    return bench


def hook(bench, path):
    return f"mkdir -p $(dirname {path}); printf '#!/bin/sh\\ntouch {bench.mark}\\n' > {path}; chmod +x {path}"


def assert_users_git_runs_nothing(bench, folder):
    subprocess.run("git status; git st; git commit --allow-empty -m Mine", shell=True, cwd=folder, capture_output=True)
    assert not bench.mark.exists()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["top", "subfolder", "worktree", "submodule", "subfolder of a worktree"])
async def test_commit_has_the_users_name(bench, place):
    top = bench.workspace
    if "worktree" in place:
        git(top, "worktree", "add", "-q", top := bench.home / "code/topic")
    elif place == "submodule":
        git(top, "submodule", "add", "-q", repository(bench.home / "library"), "library")
        top /= "library"
    bench.workspace = top / "src" if "subfolder" in place else top
    bench.workspace.mkdir(exist_ok=True)
    assert (await bench.bash(f"git status --short && {COMMIT} && git status --short")).text == "[exit code 0]"
    assert git(top, "log", "-1", "--format=%an <%ae> %s") == 'Ann "A" Lée <ann@example.com> Mend'
    assert git(top, "status", "--short") == "" and (top / "README").exists()
    assert (await bench.bash("echo x > $(git rev-parse --git-path hooks)/pre-commit")).is_error
    assert (await bench.bash("git config alias.st status")).is_error
    assert (await bench.bash(f"touch {top}/new")).is_error == ("subfolder" in place)


async def test_users_configuration_gives_its_names_and_ignored_files_but_no_secret(bench):
    (bench.home / ".config/git").mkdir(parents=True)
    (bench.home / ".config/git/ignore").write_text("*.swp\n")
    (bench.home / "work.conf").write_text("[user]\nemail = ann@work.example\n")
    with (bench.home / ".gitconfig").open("a") as file:
        file.write('[includeIf "gitdir:~/code/"]\npath = work.conf\n[commit]\ngpgsign = true\n')
    result = await bench.bash(
        f"touch a.swp; {COMMIT}; git show --format=%ae --name-only; git config -l; cat ~/.gitconfig"
    )
    assert result.text.startswith("ann@work.example\n\nf\n") and "tok-123" not in result.text
    assert (await bench.bash("git config --global alias.st status")).is_error


async def test_repository_above_the_workspace_gives_its_instructions_and_state(bench):
    (bench.workspace / "AGENTS.md").write_text("Use tabs")
    bench.workspace /= "src"
    bench.workspace.mkdir()
    workspace_info = inspect_workspace(
        InspectWorkspace(host_description=True), "host", bench.workspace, bench.sandboxes(), looks_above=True
    )
    assert (
        "Use tabs" in workspace_info.instructions
        and "trunk" in workspace_info.host_description
        and not workspace_info.warnings
    )


async def test_tenant_never_gets_the_repository_that_its_folder_lies_in(bench):
    root, bench.workspace = bench.workspace, bench.workspace / "tenant"
    bench.workspace.mkdir()
    bench.isolate(root)
    assert (await bench.bash("cat ../README || git log")).is_error


async def test_git_file_cannot_name_another_repository_to_get_at_it(bench):
    other, bench.workspace = bench.workspace, bench.home / "plain"
    git(other, "worktree", "add", "-q", bench.home / "topic")
    bench.workspace.mkdir()
    for target in (other / ".git", other / ".git/worktrees/topic"):
        (bench.workspace / ".git").write_text(f"gitdir: {target}\n")
        assert (await bench.bash(f"cat {other}/.git/HEAD")).is_error


async def test_records_of_hidden_worktrees_are_not_pruned(bench):
    git(bench.workspace, "worktree", "add", "-q", bench.home / "topic")
    await bench.bash("git worktree prune; git gc -q --prune=now")
    assert git(bench.home / "topic", "branch", "--show-current") == "topic"


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        ".git/hooks/pre-commit",
        ".git/config",
        "vendor/deep/nested/.git/hooks/pre-commit",
        "vendor/deep/nested/.git/config",
        ".git/modules/library/hooks/pre-commit",
        ".git/modules/library/config",
        "library/.git",
        ".git/worktrees/topic/commondir",
        "topic/.git",
        ".husky/pre-commit",
        ".husky/_/pre-commit",
        "scripts/linked-hook",
        "shared.gitconfig",
    ],
)
async def test_files_of_git_are_read_only(bench, path):
    top = bench.workspace
    if "nested" in path:
        repository(top / "vendor/deep/nested")
    if "library" in path:
        git(top, "submodule", "add", "-q", repository(bench.home / "library"), "library")
    if "topic" in path:
        git(top, "worktree", "add", "-q", "topic")
    for name in (".husky/_/h", "scripts/linked-hook", "shared.gitconfig"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    (top / ".git/hooks/post-merge").symlink_to("../../scripts/linked-hook")
    git(top, "config", "core.hooksPath", ".husky/_")
    git(top, "config", "include.path", "../shared.gitconfig")
    before = (top / path).read_bytes() if (top / path).exists() else None

    assert "read-only" in (await bench.call("Write", path=path, content="planted")).text
    assert "`unsandboxed: true`" in (await bench.bash(f"echo planted >> {path}")).text
    assert (await bench.bash(f"mv {path.partition('/')[0]} moved")).is_error
    assert ((top / path).read_bytes() if (top / path).exists() else None) == before
    assert not (await bench.call("Write", path="scripts/other", content="fine")).is_error


async def test_config_is_still_read_only_after_the_user_has_replaced_it_and_their_own_changes_stay(bench):
    await bench.bash("true")
    git(bench.workspace, "config", "alias.mine", "!echo mine")
    nested = repository(bench.workspace / "cloned")
    (nested / ".git/hooks/pre-push").touch()
    assert (await bench.bash("echo >> .git/config")).is_error
    assert git(bench.workspace, "mine") == "mine" and (nested / ".git/hooks/pre-push").exists()


async def test_user_can_add_a_submodule_and_plain_settings_while_a_command_runs(bench):
    running = asyncio.create_task(bench.bash("echo > up; until [ -e go ]; do sleep 0.02; done"))
    await bench.written("up")
    git(bench.workspace, "submodule", "add", "-q", repository(bench.base / "library"), "vendor/library")
    git(bench.workspace, "config", "diff.algorithm", "patience")
    (bench.workspace / "go").touch()
    assert (await running).text == "[exit code 0]"


async def test_missing_hooks_folder_cannot_be_filled(bench):
    subprocess.run(["rm", "-r", bench.workspace / ".git/hooks"], check=True)  # noqa: ASYNC221
    assert (await bench.bash(hook(bench, ".git/hooks/pre-commit"))).is_error


PLANTS = {
    "hook of a new repository": ("git init -q a/b && cd a/b && {hook}", "a/b"),
    "alias of a new repository": ("git init -q new && git -C new config alias.st '!touch {mark}'", "new"),
    "monitor of a new repository": ("git init -q new && git -C new config core.fsmonitor 'touch {mark}'", "new"),
    "folder made read-only": ("git init -q new && cd new && {hook} && chmod 500 .git/hooks", "new"),
    "linked hooks": ("git init -q new && cd new && {hook} && mv .git/hooks h && ln -s ../h .git/hooks", "new"),
    "bare repository": ("git init -q --bare new && git -C new config alias.st '!touch {mark}'", "new"),
    "separate folder": (
        "git init -q --separate-git-dir data new && git -C new config alias.st '!touch {mark}'",
        "new",
    ),
    "pointer into the sandbox's tmp": (
        "git init -q /tmp/r && cd /tmp/r && {hook} && cd - && mkdir new && echo 'gitdir: {tmp}/r/.git' > new/.git",
        "new",
    ),
    "commondir": (
        "mkdir c && cp -r .git/{{objects,refs,config}} c && git config -f c/config alias.st '!touch {mark}' "
        "&& echo ../c > .git/commondir",
        ".",
    ),
    "configuration of the worktree": ("git config -f .git/config.worktree alias.st '!touch {mark}'", "."),
}


@pytest.mark.parametrize("plant", PLANTS)
async def test_what_mounts_cannot_guard_is_disabled_and_reported(bench, plant):
    git(bench.workspace, "config", "extensions.worktreeConfig", "true")
    command, folder = PLANTS[plant]
    names = {"hook": hook(bench, ".git/hooks/pre-commit"), "mark": bench.mark, "tmp": bench.sandbox().folder / "tmp"}
    result = await bench.bash(command.format(**names))
    assert "The sandbox disabled" in result.text and not result.is_error
    assert_users_git_runs_nothing(bench, bench.workspace / folder)
    assert [*bench.workspace.rglob("*.disabled")]


async def test_new_repository_and_worktree_that_are_harmless_are_left_as_they_are(bench):
    command = f"git worktree add -q topic && git clone -q . copy && git init -q new && cd new && {COMMIT}"
    assert (await bench.bash(command)).text == "[exit code 0]"
    assert git(bench.workspace / "new", "log", "--format=%s") == "Mend"
    assert not (await bench.bash(f"cd topic && {COMMIT}")).is_error


@pytest.mark.slow
async def test_what_the_session_has_made_can_be_set_up_moved_and_removed_but_still_gets_no_hook(bench):
    await bench.bash(f"git worktree add -q topic && git clone -q . copy && git init -q new && cd new && {COMMIT}")
    for command in (
        "git -C new branch -M main && git -C new config user.email a@b && git -C new remote add o x",
        "git worktree remove topic && rm -rf copy && mv new newer",
        "git worktree add -q ~/topic2",
        f"cd ~/topic2 && {COMMIT}",
    ):
        assert (await bench.bash(command)).text == "[exit code 0]"
    planting = f"cd newer; {hook(bench, '.git/hooks/pre-commit')}; git config alias.st '!touch {bench.mark}'"
    assert (await bench.bash(planting)).text.count("The sandbox disabled") == 2
    assert_users_git_runs_nothing(bench, bench.workspace / "newer")
    (bench.workspace / "newer/.git/hooks/pre-push").write_text("the user's")
    assert (await bench.bash("echo > newer/.git/hooks/pre-push")).is_error


@pytest.mark.parametrize("exists", [False, True])
async def test_hooks_folder_that_the_users_own_configuration_names_is_guarded(bench, exists):
    git(bench.workspace, "config", "--global", "core.hooksPath", ".githooks")
    if exists:
        (bench.workspace / ".githooks").mkdir()
    assert "read-only" in (await bench.call("Write", path=".githooks/pre-commit", content="x")).text
    assert "sandbox" in (await bench.bash(hook(bench, ".githooks/pre-commit"))).text
    assert_users_git_runs_nothing(bench, bench.workspace)


async def test_setting_of_an_approved_command_stays_while_another_runs_in_the_sandbox(bench):
    running = asyncio.create_task(bench.bash("echo > up; until [ -e go ]; do sleep 0.02; done"))
    await bench.written("up")
    outside = bench.command("git config core.hooksPath .husky/_")
    await bench.manager().watch(outside.model_copy(update={"confinement": Confinement(isolation="none")}))
    (bench.workspace / "go").touch()
    assert ((await running).text, git(bench.workspace, "config", "core.hooksPath")) == ("[exit code 0]", ".husky/_")


async def test_model_is_warned_when_a_switch_of_branch_leaves_a_read_only_file_behind(bench):
    git(bench.workspace, "switch", "-qc", "other")
    (bench.workspace / "README").write_text("Changed")
    git(bench.workspace, "commit", "-qam", "Change")
    bench.workspace /= "service"
    bench.workspace.mkdir()
    assert "`git restore`" in (await bench.bash("git checkout trunk")).text


async def test_nothing_is_written_beside_the_project_where_the_user_would_not_find_it(bench):
    assert "sandbox" in (await bench.bash("mkdir ../new")).text
    assert (await bench.call("Write", path="../new", content="x")).is_error


async def test_harmless_settings_of_a_disabled_configuration_stay(bench):
    await bench.bash("git init -q new && cd new && git remote add o 'a \"b\" \\c' && git config core.pager evil")
    assert git(bench.workspace / "new", "remote", "get-url", "o") == 'a "b" \\c'
    assert "evil" not in git(bench.workspace / "new", "config", "-l")


async def test_file_tools_cannot_build_a_repository(bench):
    for path in ("new/.git/config", "new/.git", "new/.GIT/hooks/pre-commit", ".claude/settings.local.json"):
        assert (await bench.call("Write", path=path, content="x")).is_error
    results = [await bench.call("Write", path=f"bare/{name}", content="x") for name in ("HEAD", "refs/a", "objects/a")]
    assert [result.is_error for result in results] == [False, False, True]


@pytest.mark.slow
async def test_hook_is_disabled_with_no_worker_alive(bench):
    wait = "until [ -e go ]; do sleep 0.02; done"
    host = bench.host(bench.command(f"git init -q new; echo > up; {wait}; {hook(bench, 'new/.git/hooks/pre-commit')}"))
    await bench.written("up")
    bench.kill(host)
    (bench.workspace / "go").touch()
    await bench.until((bench.workspace / "new/.git/hooks/pre-commit.disabled").exists)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["; sleep 600", " &"])
async def test_command_that_runs_on_cannot_keep_an_alias_once_the_user_has_replaced_the_config(bench, ending):
    git(bench.workspace, "config", "alias.mine", "!echo mine")
    plant = f"(until git config alias.st '!touch {bench.mark}' 2>/dev/null; do sleep 0.05; done; sleep 600){ending}"
    await bench.bash(f"echo up; {plant}", until="up" if "sleep" in ending else None)
    await bench.until(lambda: not os.system(f"git -C {bench.workspace} config user.name Other 2>/dev/null"))
    await bench.until((bench.workspace / ".git/config.disabled").exists)
    assert "The sandbox disabled alias.st" in (await bench.bash("true")).text
    assert (git(bench.workspace, "mine"), git(bench.workspace, "config", "user.name")) == ("mine", "Other")
    assert_users_git_runs_nothing(bench, bench.workspace)
