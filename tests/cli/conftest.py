import asyncio
import shutil
import socket
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

from dawam.frontends.cli.main import main
from support.obedient import obedient
from support.terminal import Terminal


@pytest.fixture
def rig(rig):
    rig.provider.script = obedient
    return rig


@pytest.fixture
def inline(rig, capsys, monkeypatch):
    """Runs a command in this process, which saves the imports. Not for commands that handle signals."""
    monkeypatch.chdir(rig.workspace)

    def call(arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(word) for word in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err)

    return lambda *arguments: asyncio.to_thread(call, arguments)


@pytest.fixture
def dead_address():
    """A port that is ours, and that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def terminal(rig):
    """Opens a terminal in the workspace."""
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    # The path of a socket must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        yield lambda columns=80, **env: Terminal(f"{folder}/tmux", rig.workspace, columns, **env)
        subprocess.run(["tmux", "-S", f"{folder}/tmux", "kill-server"], capture_output=True, check=False)
