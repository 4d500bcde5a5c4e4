"""Reads the state of the user's git repositories, and decides whether a change of that state forbids an undo.

An undo writes files, and never writes in a `.git`. After a plain commit that is safe: the commit stays, and the files
differ from it by the work that was undone. After a switch, reset, merge or rebase, an undo would lay the files of one
commit over another. After `git stash pop`, it would delete changes that the stash no longer has.

A repository's files are parsed here, because running git in it would obey its configuration.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .gitignore import git_folders
from .snapshot import GitState, folders_above

_UNFINISHED = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
_COMMITS = ("commit:", "commit (initial):", "commit (amend):")
_REFLOG_ENTRY = re.compile(r"([0-9a-f]+) ([0-9a-f]+) [^\t]*> (\d+) [-+]\d+\t?(.*)")
_ID = re.compile(r"[0-9a-f]{40,64}")
_LONGEST_LINE = 4096


class Move(NamedTuple):
    """A change of a repository's state, with a description for the user."""

    text: str
    forbids_undo: bool


class _ReflogEntry(NamedTuple):
    old: str
    new: str
    at: int
    why: str


def read(workspace: Path, excluded: Iterable[str]) -> dict[str, GitState]:
    """The state of each repository, by its folder. A snapshot's `excluded` paths show where each `.git` is."""
    folders = {"", *(path.rpartition("/")[0] for path in excluded if path.endswith("/.git"))}
    return {folder: _read_state(root) for folder in folders if (root := _root(workspace, folder))}


def moves(
    workspace: Path,
    before: Mapping[str, GitState] | None,
    now: Mapping[str, GitState],
    paths: Collection[str],
    since: float,
) -> list[Move]:
    """How each repository has moved. A move can forbid an undo only in a repository that holds one of the `paths`."""
    touched = {next((folder for folder in folders_above(path) if folder in now), "") for path in paths}
    found = []
    for folder, state in sorted(now.items()):
        if not (root := _root(workspace, folder)):
            continue
        if before is None:
            moved = _moves_in_reflog(root, since)
        elif folder in before:
            moved = _moves(root, before[folder], state)
        else:
            continue
        where = f"in {folder}, " if folder else ""
        found += [Move(where + move.text, move.forbids_undo and folder in touched) for move in moved]
    return found


def _moves(root: Path, old: GitState, new: GitState) -> Iterator[Move]:
    own, shared = git_folders(root)
    if old.ref != new.ref:
        yield Move(f"HEAD moved from {_name(old)} to {_name(new)}", True)
    elif old.commit != new.commit:
        log = _reflog(shared / "logs" / new.ref if new.ref else own / "logs" / "HEAD")
        starts = [index for index, one in enumerate(log) if one.old == (old.commit or "0" * len(one.old))]
        were_commits = bool(starts) and all(one.why.startswith(_COMMITS) for one in log[starts[-1] :])
        name = _name(new) if new.ref else "HEAD"
        if were_commits:
            yield Move(f"{name} has the new commit {new.commit[:7]}", False)
        else:
            yield Move(f"{name} moved from {old.commit[:7] or 'no commit'} to {new.commit[:7] or 'no commit'}", True)
    if old.unfinished != new.unfinished:
        yield Move(f"a {new.unfinished} has begun" if new.unfinished else f"a {old.unfinished} has ended", True)
    if old.stash != new.stash:
        if old.stash and all(one.new != old.stash for one in _reflog(shared / "logs/refs/stash")):
            yield Move(f"the stash {old.stash[:7]} was popped or dropped", True)
        else:
            yield Move(f"the stash has the new entry {new.stash[:7]}", False)


def _moves_in_reflog(root: Path, since: float) -> Iterator[Move]:
    """The moves that the reflog shows. This is for snapshots of releases through c5df38a, which hold no git state."""
    for one in _reflog(git_folders(root)[0] / "logs" / "HEAD"):
        if one.at >= int(since) and one.old != one.new and not one.why.startswith(_COMMITS):
            yield Move(f"HEAD moved ({one.why})", True)


def _name(state: GitState) -> str:
    return f"the branch {state.ref.removeprefix('refs/heads/')}" if state.ref else f"the commit {state.commit[:7]}"


def _root(workspace: Path, folder: str) -> Path | None:
    places = [workspace / folder] if folder else [workspace, *workspace.parents]
    return next((one for one in places if os.path.lexists(one / ".git")), None)


def _read_state(root: Path) -> GitState:
    own, shared = git_folders(root)
    text = next(_lines(own / "HEAD"), "")
    ref = text.removeprefix("ref: ") if text.startswith("ref: ") else ""
    commit = _resolved(shared, ref) if ref else text
    commit = commit if _ID.fullmatch(commit) else ""
    if tables := list(_lines(own / "reftable" / "tables.list")):
        # Only git can read this format. The name of the newest table changes whenever any ref does.
        ref, commit = "", tables[-1].removesuffix(".ref").rpartition("-")[2]
    stashes = _reflog(shared / "logs/refs/stash")
    unfinished = next((name for file, name in _UNFINISHED.items() if os.path.lexists(own / file)), "")
    return GitState(ref, commit, stashes[-1].new if stashes else "", unfinished)


def _resolved(shared: Path, ref: str) -> str:
    packed = (line.partition(" ")[0] for line in _lines(shared / "packed-refs") if line.endswith(f" {ref}"))
    return next(_lines(shared / ref), "") or next(packed, "")


def _reflog(path: Path) -> list[_ReflogEntry]:
    matches = filter(None, map(_REFLOG_ENTRY.match, _lines(path)))
    return [_ReflogEntry(match[1], match[2], int(match[3]), match[4]) for match in matches]


def _lines(path: Path) -> Iterator[str]:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                while line := file.readline(_LONGEST_LINE):
                    yield os.fsdecode(line).rstrip("\n")
