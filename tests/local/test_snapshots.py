"""Snapshots of real folders. The first eleven tests are ways in which other tools have lost people's files."""

import os
import random
import shutil
import stat
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from dawam.local.checkpoints import git_state, scan
from dawam.local.checkpoints.git import SnapshotError, SnapshotsUnsupportedError
from dawam.local.checkpoints.restore import restore
from dawam.local.checkpoints.scan import Scope
from dawam.local.checkpoints.snapshot import Snapshot
from dawam.local.checkpoints.timeline import Checkpoint, Event, UndoRecord
from support.disk import NoMountError, small_disk
from support.snapshots import Bench


def tree(folder, *, times=False):
    """Everything in a folder, each `.git` too."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            content = path.readlink() if path.is_symlink() else path.read_bytes() if path.is_file() else None
            found[str(path.relative_to(folder))] = status.st_mode, content, times and status.st_ctime_ns
    return found


@pytest.fixture
def bench(tmp_path, monkeypatch):
    for name, variable in (("user", "HOME"), ("user/.config", "XDG_CONFIG_HOME"), ("state", "DAWAM_HOME")):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))
    (tmp_path / "workspace").mkdir()
    bench = Bench(tmp_path.resolve() / "workspace")
    bench.sh("git init -q; echo one > a; printf '.env\\nbuild/\\n' > .gitignore; git add .; git commit -qm first")
    return bench


def test_nested_repositories_and_submodules_are_saved_by_file_and_never_renamed(bench):
    bench.sh("""git init -q inner; echo in > inner/f; git -C inner add f; git -C inner commit -qm f
        git -c protocol.file.allow=always submodule -q add ./inner module""")
    whole, pointer = tree(bench.workspace), (bench.workspace / "module/.git").lstat().st_ctime_ns
    inner = (bench.workspace / "inner/.git").lstat().st_ctime_ns, tree(bench.workspace / "inner/.git", times=True)
    bench.undo(bench.work("echo x > inner/f; rm module/f; echo x > module/new"))
    assert tree(bench.workspace) == whole
    assert (bench.workspace / "module/.git").lstat().st_ctime_ns == pointer
    assert (bench.workspace / "inner/.git").lstat().st_ctime_ns == inner[0]
    assert tree(bench.workspace / "inner/.git", times=True) == inner[1]


def test_nested_repository_without_a_commit_does_not_leave_an_old_snapshot_in_use(bench):
    bench.take()
    bench.sh("git init -q fresh; echo draft > fresh/f; echo two > a")
    bench.undo(bench.work("echo three > a; rm fresh/f"))
    assert (bench.read("a"), bench.read("fresh/f")) == ("two\n", "draft\n")


def test_inherited_variables_do_not_lead_git_to_the_users_repository(bench, monkeypatch):
    own = bench.workspace / ".git"
    for name, value in {"INDEX_FILE": own / "index", "DIR": own, "OBJECT_DIRECTORY": own / "objects"}.items():
        monkeypatch.setenv(f"GIT_{name}", str(value))
    bench.sh("echo staged > a; git add a; echo unstaged > a")
    bench, untouched = Bench(bench.workspace), tree(own, times=True)
    before, after = bench.work("echo x > a; echo x > b")
    assert b"-unstaged\n+x\n" in bench.git.diff(before.entries, after.entries)
    bench.undo((before, after))
    assert (bench.read("a"), tree(own, times=True)) == ("unstaged\n", untouched)


@pytest.mark.parametrize("settings", ["~/.gitconfig", ".git/config"], ids=["global", "workspace"])
def test_no_program_that_git_settings_name_is_run(bench, tmp_path, settings):
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    keys = "gpg.program core.fsmonitor filter.f.clean filter.f.smudge diff.external diff.f.textconv core.pager"
    bench.sh(f"""for key in {keys}; do git config -f {settings} $key {program}; done
        git config -f {settings} commit.gpgSign true; git config -f {settings} core.autocrlf true
        echo '* filter=f diff=f' > .gitattributes""")
    before, after = bench.work("echo two > a; echo x > b")
    assert b"-one\n+two\n" in bench.git.diff(before.entries, after.entries)
    bench.undo((before, after))
    assert (bench.workspace / "a").read_bytes() == b"one\n"
    assert not (tmp_path / "ran").exists()
    bench.sh("git status")
    assert (tmp_path / "ran").exists()


def test_files_that_were_never_committed_or_saved_are_not_deleted(bench):
    bench.sh("echo draft > untracked; echo dirty > a; echo key > .env; mkfifo pipe")
    change = bench.work("mkdir -p new/build; echo x > new/f; echo kept > new/build/out; echo x > untracked")
    bench.sh("echo mine > later")
    bench.undo(change)
    texts = [bench.read(path) for path in ("untracked", "a", ".env", "later", "new/build/out")]
    assert texts == ["draft\n", "dirty\n", "key\n", "mine\n", "kept\n"]
    assert (bench.workspace / "pipe").is_fifo()
    assert not (bench.workspace / "new/f").exists()


@pytest.mark.parametrize(
    ("script", "stays"),
    [
        ("rm .gitignore", ".env"),
        ("echo data >> .gitignore; echo key > data", "data"),
        ("mv .env env.old", "env.old"),
        ("mv build out", "out/f"),
    ],
)
def test_change_of_what_is_ignored_gets_no_ignored_file_deleted(bench, script, stays):
    bench.sh("echo key > .env; mkdir build; echo key > build/f")
    bench.undo(bench.work(script))
    assert (bench.read(".gitignore"), bench.read(stays)) == (".env\nbuild/\n", "key\n")


def test_edits_of_another_session_stay_and_one_to_the_same_file_is_a_conflict(bench):
    bench.sh("echo one > b")
    mine, other = bench.work("echo mine > a"), Bench(bench.workspace, "other")
    other.work("echo theirs > b")
    assert bench.undo(mine).conflicts == []
    assert (bench.read("a"), bench.read("b")) == ("one\n", "theirs\n")
    mine = bench.work("echo mine > a")
    other.work("echo theirs >> a")
    assert bench.make_plan(mine).conflicts == ["a"]


def test_restore_can_be_reversed_with_the_later_edits_that_it_overwrote(bench):
    change = bench.work("echo two > a; echo new > b")
    bench.sh("echo mine >> b")
    whole, plan = tree(bench.workspace), bench.undo(change)
    assert not (bench.workspace / "b").exists()
    bench.undo((Snapshot(plan.present), bench.take()))
    assert tree(bench.workspace) == whole


def test_home_and_a_large_workspace_are_refused_before_anything_is_stored(bench, monkeypatch):
    with pytest.raises(SnapshotsUnsupportedError, match="your whole home"):
        Bench(Path.home().resolve()).take()
    bench.sh("mkdir build; truncate -s 1G build/ignored big")
    with pytest.raises(SnapshotsUnsupportedError, match="too large, with over 500 MB"):
        bench.take()
    bench.sh("rm big; touch {1..9}")
    monkeypatch.setattr(scan, "MAX_FILES", 10)
    with pytest.raises(SnapshotsUnsupportedError, match="too large, with over 10 files"):
        bench.take()
    assert not list(bench.git.folder.glob("objects/pack/*.pack"))


async def test_no_lock_outlives_a_process_that_was_killed(bench):
    holder = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, bench.git.folder / "lock"], **pipes) as process:  # noqa: ASYNC220
        process.stdout.readline()
        process.kill()
    for folder in (bench.git.folder, bench.workspace / ".git"):
        (folder / "index.lock").touch()
    async with bench.store.locked():
        bench.undo(bench.work("echo two > a"))
    assert bench.read("a") == "one\n"
    assert (bench.workspace / ".git/index.lock").exists()


@pytest.mark.slow
def test_abandoned_packs_and_the_content_of_old_snapshots_are_deleted(bench, monkeypatch):
    monkeypatch.setattr("dawam.local.checkpoints.store.SESSION_BYTES", 500_000)
    store, packs = bench.store, bench.git.folder / "objects/pack"
    (packs / "tmp_pack_abc").write_bytes(b"x" * 10**6)
    bench.sh("touch {1..20}")
    git, contents = store.git(bench.workspace), [random.randbytes(100_000) for _ in range(9)]
    assert list(packs.iterdir()) == []
    for number, content in enumerate(contents):
        before = store.take(git, Scope(bench.workspace))
        (bench.workspace / "a").write_bytes(content)
        after = store.take(git, Scope(bench.workspace))
        checkpoint = Checkpoint(input_id=str(number), seq=number, workspace="", before=before, after=after)
        store.update(checkpoints=(*store.timeline.checkpoints, checkpoint))
        store.trim(git)
        assert sum(path.stat().st_size for path in packs.iterdir()) <= 500_000
    again = Bench(bench.workspace)
    again.undo((again.store.load(git, before), again.store.load(git, after)))
    assert (bench.workspace / "a").read_bytes() == contents[-2]


def test_snapshots_of_a_session_that_was_not_used_for_a_month_are_deleted(bench):
    old, recent = Bench(bench.workspace, "old"), Bench(bench.workspace, "recent")
    old.take(), recent.take()
    os.utime(old.git.folder, (0, time.time() - 31 * 86400))
    bench.store.trim_others()
    assert (old.git.folder.exists(), recent.git.folder.exists()) == (False, True)


def test_bytes_modes_links_odd_names_and_empty_folders_come_back_exactly(bench):
    bench.sh(r"""printf 'a\r\nb\n\xff' > mixed; echo '* text=auto eol=lf' > .gitattributes; chmod 600 mixed
        mkdir -m 750 empty folder; echo x > folder/f; echo x > file; ln -s a link; ln -s gone dangling
        for name in $'new\nline' $'\xe9' ':(glob)*' '-rf' 'é 你'; do echo x > "./$name"; done""")
    whole = tree(bench.workspace)
    before, after = bench.work("rm -r ./*; echo x > folder; mkdir -p file/in link; echo x > file/in/f; ln -s file a")
    assert b"deleted file mode 120000" in bench.git.diff(before.entries, after.entries)
    bench.undo((before, after))
    assert tree(bench.workspace) == whole


def test_nothing_is_read_or_written_through_a_link(bench, tmp_path):
    bench.sh("mkdir ../outside src; echo theirs > ../outside/f; echo theirs > ../outside/g; echo ours > src/f")
    outside = tree(tmp_path / "outside")
    change = bench.work("rm -r src a; ln -s ../outside src; ln ../outside/g a")
    assert "src/f" not in change[1].entries
    bench.undo(change)
    assert (bench.read("src/f"), bench.read("a"), tree(tmp_path / "outside")) == ("ours\n", "one\n", outside)

    plan = bench.make_plan(bench.work("echo changed > src/f"))
    bench.sh("rm -r src; ln -s ../outside src")
    with bench.git.reading() as read:
        assert list(restore(bench.workspace, plan, read)) == ["src/f"]
    assert tree(tmp_path / "outside") == outside


def test_what_is_ignored_is_what_git_would_ignore(bench):
    bench.sh("""echo '*.swp' > ~/patterns; git config --global core.excludesFile '~/patterns'
        echo local >> .git/info/exclude; mkdir -p sub/build; git init -q sub/inner
        echo own >> sub/inner/.git/info/exclude
        cd sub; touch x.swp local .env own inner/own inner/f build/forced build/out; git add -f build/forced""")
    expected = {"own", "inner", "inner/f", "build", "build/forced"}
    assert {path[4:] for path in bench.take().entries if path.startswith("sub/")} == expected
    assert set(Bench(bench.workspace / "sub", "part").take().entries) == expected


def test_project_in_a_repository_that_ignores_everything_is_saved(bench):
    bench.sh("echo '*' > .gitignore; mkdir project; touch project/f")
    assert list(Bench(bench.workspace / "project", "part").take().entries) == ["f"]


def test_rewrite_that_keeps_the_size_and_time_is_seen(bench):
    time.sleep(0.06)  # Until then a file is read again whatever its times say.
    bench.undo(bench.work("touch -r a ../time; echo two > a; touch -r ../time a"))
    assert bench.read("a") == "one\n"


def test_overdue_snapshot_leaves_out_what_was_written_after_the_answer(bench):
    before = bench.take()
    bench.sh("echo work > b; sleep 0.02")
    answered = time.time()
    bench.sh("sleep 0.02; echo mine > a; echo mine > c")
    assert before.differing(bench.take(before, until=answered)) == ["b"]


def test_git_in_the_workspace_is_not_the_one_that_runs(bench, monkeypatch):
    (planted := bench.workspace / "git").write_text("#!/bin/sh\nexit 9\n")
    planted.chmod(stat.S_IRWXU)
    monkeypatch.setenv("PATH", f"{bench.workspace}:.:{os.environ['PATH']}")
    assert "a" in Bench(bench.workspace).take().entries


def test_lost_content_is_an_error_that_says_what_to_do(bench):
    bench.take()
    shutil.rmtree(bench.git.folder / "objects/pack")
    with pytest.raises(SnapshotError, match=r"damaged\. Delete that folder"):
        Bench(bench.workspace).take()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_owners_come_back_with_files_links_and_folders(bench):
    bench.sh("mkdir d; echo x > d/f; ln -s f d/l; echo x > b; chown -Rh 1234:4321 a b d; chmod 4755 d/f")
    whole = tree(bench.workspace)
    bench.undo(bench.work("rm -r d b; echo two > a; echo y > b"))
    statuses = [(bench.workspace / path).lstat() for path in ("a", "b", "d", "d/f", "d/l")]
    assert ({(one.st_uid, one.st_gid) for one in statuses}, tree(bench.workspace)) == ({(1234, 4321)}, whole)


@pytest.mark.parametrize(
    ("work", "save"),
    [
        ("echo agent > a", "echo mine > a"),
        ("rm a", "echo mine > a"),
        ("rm a; ln -s b a", "rm a; echo mine > a"),
        ("rm a; mkdir a", "rmdir a; echo mine > a"),
        ("echo agent > other; ln -f other a", "rm a; echo mine > a"),
        ("echo agent > new", "echo mine > new"),
        ("rm link", "echo mine > link"),
    ],
)
def test_save_that_is_made_after_the_plan_stays_and_is_a_failure(bench, work, save):
    bench.sh("ln -s a link")
    plan, path = bench.make_plan(bench.work(work)), save.split()[-1]
    bench.sh(save)
    with bench.git.reading() as read:
        assert (list(restore(bench.workspace, plan, read)), bench.read(path)) == ([path], "mine\n")


def test_hard_link_is_not_split(bench):
    bench.sh("ln a ../twin")
    bench.undo(bench.work("echo two > a"))
    assert (bench.read("../twin"), (bench.workspace / "a").stat().st_nlink) == ("one\n", 2)


@pytest.mark.parametrize(
    ("script", "named", "is_refused"),
    [
        ("git switch -q topic", "from the branch main to the branch topic", True),
        ("git switch -q --detach topic", "from the branch main to the commit", True),
        ("git reset -q --hard topic", "the branch main moved from", True),
        ("git merge -q topic", "the branch main moved from", True),
        ("git commit -q --allow-empty -m more; git rebase -q topic", "the branch main moved from", True),
        ("git merge -q --no-ff --no-commit topic", "a merge has begun", True),
        ("git stash pop -q", "was popped or dropped", True),
        ("echo x > a; git stash -q; echo y > a", "the stash has the new entry", False),
        ("echo x > a; git commit -qam x; git commit -q --amend -m y; git pack-refs --all", "the new commit", False),
        ("git -C inner switch -qc other; echo x > inner/f", "in inner, HEAD moved", True),
        ("git -C inner switch -qc other; echo x > a", "in inner, HEAD moved", False),
        ("git -C tree reset -q --hard topic", "in tree, the branch tree moved", True),
    ],
)
def test_move_in_git_is_named_and_forbids_an_undo_that_would_mix_two_commits(bench, script, named, is_refused):
    bench.sh("""git branch -M main; git switch -qc topic; echo two > a; git commit -qam two; git switch -q main
        git init -q inner; git worktree add -q tree; echo stashed > a; git stash -q""")
    before, after = bench.work(script)
    # A worktree shares the stash, so that is named for it too.
    move, *_ = git_state.moves(
        bench.workspace, before.git_states, after.git_states, bench.make_plan((before, after)).wanted, 0
    )
    assert (named in move.text, move.forbids_undo) == (True, is_refused), move


def test_move_since_a_snapshot_of_the_last_release_is_found_in_the_reflog(bench):
    began = time.time() - 1
    bench.sh("git switch -qc topic; echo two > a; git commit -qam two")
    assert git_state.moves(bench.workspace, None, bench.take().git_states, ["a"], began) == []
    bench.sh("git switch -q -")
    (move,) = git_state.moves(bench.workspace, None, bench.take().git_states, ["a"], began)
    assert ("from topic" in move.text, move.forbids_undo) == (True, True)


def test_what_an_undo_replaced_and_the_snapshots_of_calls_last_as_long_as_their_checkpoint(bench, monkeypatch):
    monkeypatch.setattr("dawam.local.checkpoints.store.KEPT_CHECKPOINTS", 1)
    store, git, blobs = bench.store, bench.git, []
    for number in range(3):
        bench.sh(f"echo {number} > .env")
        blobs.append(store.take_partial(git, Scope(bench.workspace), [".env"]))
    whole = store.take(git, Scope(bench.workspace))
    old, new = (Checkpoint(input_id="", seq=seq, workspace="", before=whole, after=whole) for seq in (1, 5))
    undos = [UndoRecord(seq=seq, workspace="", changes=((blob, blob),)) for seq, blob in ((4, blobs[0]), (9, blobs[1]))]
    store.update(checkpoints=(old, new), undos=tuple(undos))
    store.update_last(Event(snapshot=blobs[2]))
    store.trim(git)
    again = Bench(bench.workspace).store
    assert again.timeline.undos == (undos[1],)
    for number in (1, 2):
        assert f"+{number}\n".encode() in git.diff({}, again.load(git, blobs[number]).entries)
    with pytest.raises(SnapshotError):
        again.load(git, blobs[0])


@pytest.mark.slow
@pytest.mark.parametrize("filled", ["before", "meanwhile"])
def test_full_disk_is_named_and_the_snapshot_leaves_nothing_on_it(bench, tmp_path, monkeypatch, filled):
    for number in range(6):
        (bench.workspace / str(number)).write_bytes(random.randbytes(2**20))
    with ExitStack() as stack:
        try:
            disk = stack.enter_context(small_disk(tmp_path / "state", 16))
        except NoMountError as error:
            pytest.skip(str(error))
        bench, read = Bench(bench.workspace), scan._read
        if filled == "before":
            disk.fill(leaving=6 * 2**20 + 2**19)
        else:
            monkeypatch.setattr(scan, "_read", lambda *args: (args[1] == "0" and disk.fill(2**19), read(*args))[1])
        with pytest.raises(SnapshotError, match=str(bench.git.folder)):
            bench.take()
        assert list(bench.git.folder.glob("objects/pack/*")) == []
        monkeypatch.setattr(scan, "_read", read)
        disk.free()
        assert "5" in bench.take().entries
