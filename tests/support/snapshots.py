"""Snapshots of a real folder, without a session."""

import os
import subprocess
from pathlib import Path

from dawam.config import Config
from dawam.local.checkpoints.restore import histories_between, make_plan, restore
from dawam.local.checkpoints.scan import Scope
from dawam.local.checkpoints.store import SnapshotStore


class Bench:
    """A workspace, and one session's snapshots of it."""

    def __init__(self, workspace, session="s"):
        self.workspace, config = workspace, Config.load()
        self.store = SnapshotStore(config, session)
        self.git = self.store.git(workspace)

    def sh(self, script):
        identity = {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
        environment = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), **identity}
        done = subprocess.run(["bash", "-ec", script], cwd=self.workspace, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def take(self, *earlier, **options):
        return self.store.load(self.git, self.store.take(self.git, Scope(self.workspace, (), *earlier, **options)))

    def work(self, script):
        before = self.take()
        self.sh(script)
        return before, self.take(before)

    def make_plan(self, change):
        return make_plan(histories_between([change]), self.take(change[0]), change[0])

    def undo(self, change):
        plan = self.make_plan(change)
        with self.git.reading() as read:
            assert restore(self.workspace, plan, read) == {}
        return plan

    def read(self, path):
        return (self.workspace / path).read_text()
