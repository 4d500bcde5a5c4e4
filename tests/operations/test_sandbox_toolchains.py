"""What is on PATH runs in the sandbox with its installation, and the rest of home stays hidden."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.sandbox import needs_sandbox

pytestmark = needs_sandbox
UV_PYTHON = ".local/share/uv/python/cpython-3.12.8"
NODE = ".nvm/versions/node/v22.1.0"
HERE = '"$(dirname "$(readlink -f "$0")")"'

# Each is laid out as its installer does it. A value that begins with -> is a link, and one with #! a program.
INSTALLATIONS = {
    "pyenv": (
        ".pyenv/shims",
        {
            ".pyenv/shims/tool": "#!/bin/sh\nexec {home}/.pyenv/libexec/pyenv",
            ".pyenv/libexec/pyenv": "#!/bin/sh\ncat ~/.pyenv/versions/$(cat ~/.pyenv/version)/lib/data",
            ".pyenv/version": "3.12.1",
            ".pyenv/versions/3.12.1/lib/data": "works",
        },
        [".pyenv/versions/3.12.1/pip.conf", ".pypirc", ".config/pip/pip.conf"],
    ),
    "nvm": (
        f"{NODE}/bin",
        {
            f"{NODE}/bin/tool": "-> ../lib/node_modules/tool/bin/cli",
            f"{NODE}/lib/node_modules/tool/bin/cli": f"#!/bin/sh\ncat {HERE}/../data",
            f"{NODE}/lib/node_modules/tool/data": "works",
        },
        [f"{NODE}/etc/npmrc", ".npmrc", ".nvm/.npmrc"],
    ),
    "cargo": (
        ".cargo/bin",
        {
            ".cargo/bin/cargo": "-> rustup",
            ".cargo/bin/tool": "-> rustup",
            ".cargo/bin/rustup": "#!/bin/sh\ntouch ~/.cargo/.lock && cat ~/.rustup/toolchains/a ~/.cargo/registry/b",
            ".rustup/toolchains/a": "wor",
            ".cargo/registry/b": "ks",
        },
        [".cargo/credentials.toml", ".cargo/credentials", ".cargo/config.toml"],
    ),
    "pipx on a Python of uv": (
        ".local/bin",
        {
            ".local/bin/tool": "-> {home}/.local/share/pipx/venvs/tool/bin/tool",
            ".local/share/pipx/venvs/tool/pyvenv.cfg": "",
            ".local/share/pipx/venvs/tool/bin/tool": f"#!/bin/sh\nexec {HERE}/python",
            ".local/share/pipx/venvs/tool/bin/python": "-> {home}/.local/share/uv/python/cpython-3.12/bin/python",
            ".local/share/uv/python/cpython-3.12": "-> cpython-3.12.8",
            f"{UV_PYTHON}/bin/python": f"#!/bin/sh\ncat {HERE}/../lib/data",
            f"{UV_PYTHON}/lib/data": "works",
        },
        [
            ".local/share/uv/credentials/credentials.toml",
            ".local/share/pipx/venvs/tool/pipx_metadata.json",
            ".local/share/keyrings/login.keyring",
            ".local/state/history",
        ],
    ),
    "a script whose interpreter is off PATH": (
        "bin",
        {
            "bin/tool": "#!{home}/opt/lang/bin/lang",
            "opt/lang/bin/lang": "#!/bin/sh\ncat ~/opt/lang/lib/data",
            "opt/lang/lib/data": "works",
        },
        ["notes", "lib/notes", "opt/lang/token"],
    ),
    "links into dotfiles": (
        "bin",
        {"bin": "-> dotfiles/scripts", "dotfiles/scripts/tool": "#!/bin/sh\nprintf works"},
        ["dotfiles/ssh_config"],
    ),
    "an unknown installer": (
        ".cloud/bin",
        {".cloud/bin/tool": "#!/bin/sh\nprintf works", ".cloud/bin/key": "-> ../config.yml"},
        [".cloud/config.yml", ".cloud/bin/key"],
    ),
}


def lay_out(home, files):
    for name, content in files.items():
        (path := home / name).parent.mkdir(parents=True, exist_ok=True)
        content = content.replace("{home}", str(home))
        if content.startswith("-> "):
            path.symlink_to(content[3:])
        else:
            path.write_text(content)
            path.chmod(0o755 if content.startswith("#!") else 0o644)


@pytest.mark.parametrize("name", INSTALLATIONS)
async def test_program_runs_and_its_credentials_stay_hidden(bench, monkeypatch, name):
    folder, files, credentials = INSTALLATIONS[name]
    lay_out(bench.home, files)
    lay_out(bench.home, dict.fromkeys(credentials, "tok-123"))
    monkeypatch.setenv("PATH", f"{bench.home / folder}:{os.environ['PATH']}")
    bench.isolate()
    assert (await bench.bash("tool")).text == "works\n[exit code 0]"
    assert (await bench.bash("echo >> $(command -v tool)")).is_error
    assert "tok-123" not in (await bench.bash("grep -Rs tok- ~")).text
    for path in credentials:
        assert "tok-123" not in (await bench.call("Read", path=f"~/{path}")).text


async def test_program_that_is_installed_meanwhile_runs(bench, monkeypatch):
    folder, files, _ = INSTALLATIONS["pipx on a Python of uv"]
    (bench.home / folder).mkdir(parents=True)
    os.utime(bench.home / folder, (0, 0))
    monkeypatch.setenv("PATH", f"{bench.home / folder}:{os.environ['PATH']}")
    bench.isolate()
    assert (await bench.bash("tool")).is_error
    lay_out(bench.home, files)
    assert not (await bench.bash("tool")).is_error


@pytest.mark.parametrize("folder", ["", ".ssh", ".local", ".."])
async def test_path_does_not_open_home_or_its_keys(bench, monkeypatch, folder):
    lay_out(bench.home, dict.fromkeys([".ssh/id_test", ".local/share/keyrings/login"], "tok-123"))
    monkeypatch.setenv("PATH", f"{bench.home / folder}:{os.environ['PATH']}")
    bench.isolate()
    assert (await bench.bash("grep -Rs tok- ~")).text == "[exit code 1]"


async def test_link_that_a_command_leaves_on_path_opens_nothing(bench, monkeypatch):
    lay_out(bench.home, {"other/bin/tool": "#!/bin/sh\necho tok-123", "other/lib/code": "tok-123"})
    monkeypatch.setenv("PATH", f"{bench.workspace}/.venv/bin:{bench.workspace}/bin:{os.environ['PATH']}")
    bench.isolate()
    await bench.bash(
        "mkdir -p .venv/bin; ln -s ~/other/bin/tool .venv/bin; ln -s ~/other/lib bin; "
        "echo home = ~/other/bin > .venv/pyvenv.cfg"
    )
    assert "tok-123" not in (await bench.bash("tool; cat bin/code ~/other/lib/code")).text


async def test_real_venv_runs_on_a_python_that_is_not_on_path(bench, monkeypatch):
    (python := bench.home / "miniconda").symlink_to(sys.base_prefix)
    command = [python / "bin" / Path(os.path.realpath(sys.executable)).name, "-m", "venv", "--without-pip", ".venv"]
    subprocess.run(command, cwd=bench.workspace, check=True)  # noqa: ASYNC221
    monkeypatch.setenv("PATH", f"{os.defpath}:/usr/local/bin")
    bench.isolate()
    result = await bench.bash(".venv/bin/python -c 'import json, sys; print(sys.prefix)'")
    assert result.text == f"{bench.workspace}/.venv\n[exit code 0]"


async def test_with_the_network_cargo_can_fill_a_cache_of_the_sessions_own(bench, monkeypatch):
    folder, files, _ = INSTALLATIONS["cargo"]
    lay_out(bench.home, files | {f"{folder}/.env": "tok-123"})
    monkeypatch.setenv("PATH", f"{bench.home / folder}:{os.environ['PATH']}")
    bench.isolate(sandbox_network=True)
    assert not (await bench.bash("mkdir -p ~/.cargo/registry/new")).is_error
    assert not (bench.home / ".cargo/registry/new").exists()
    assert "tok-123" not in (await bench.bash(f"cat ~/{folder}/.env")).text
