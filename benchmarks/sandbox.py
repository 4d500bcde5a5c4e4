"""A Bash turn in the sandbox, against one of the last release that ran commands without it by default."""

import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from statistics import median

from checkpoints import make_repository
from lab import HERE, table, verdict
from peers import BASH, collect, launch

RELEASE = "c5df38a"
BEFORE, SANDBOXED, BARE = f"Release {RELEASE}, no sandbox", "Sandboxed", "With `--no-sandbox`"


def sandbox(lab, options):
    """One session of 100 turns, in each of three workspaces. The contenders take turns."""
    contenders = {
        BEFORE: {"python": _install_release(lab)},
        SANDBOXED: {"variables": {"DAWAM_SANDBOX": "true"}},
        BARE: {"variables": {"DAWAM_SANDBOX": "false"}},
    }
    workspaces = {"An empty folder": Path.mkdir, "A clone of Dawam": _clone, "10,000 files": make_repository}
    times = {}
    for title, make in workspaces.items():
        make(workspace := Path(tempfile.mkdtemp(dir=lab.folder), "project"))
        runs = {name: [] for name in contenders}
        for _ in range(options.rounds):
            for name, how in contenders.items():
                started = launch(lab, BASH, 100, [uuid.uuid4().hex], cwd=workspace, **how)
                runs[name].append(collect(lab, BASH, *started)["ms"])
        print(title, {name: [round(ms, 1) for ms in each] for name, each in runs.items()}, file=sys.stderr)
        times[title] = {name: median(each) for name, each in runs.items()}
    table(("ms a turn", *contenders), *((title, *(f"{ms:.0f}" for ms in row.values())) for title, row in times.items()))
    for title, row in times.items():
        verdict(f"sandboxed / the release, {title.lower()}", row[SANDBOXED] / row[BEFORE], 1)


def _clone(folder, commit="HEAD"):
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", HERE.parent, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)


def _install_release(lab):
    _clone(source := lab.folder / "release", RELEASE)
    subprocess.run([sys.executable, "-m", "venv", venv := lab.folder / "venv"], check=True)
    install = [venv / "bin/pip", "install", "--quiet", "--constraint", source / ".ci/constraints.txt", source]
    subprocess.run(install, check=True)
    return venv / "bin/python"
