"""What a session's commands and file tools can reach, under real bubblewrap."""

import asyncio
import os
import re
import socket
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from dawam.activities.operations.cleanup import ClaimListing
from dawam.activities.sandbox import contents, session_folder
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.workspace.instructions import read_instructions
from dawam.activities.workspace.skills import discover_skills
from dawam.session.errors import UsageError
from dawam.store.blobs.base import session_key
from support.sandbox import needs_sandbox

pytestmark = [needs_sandbox, pytest.mark.usefixtures("python_on_path")]
SKILL = "---\ndescription: A skill\n---\nBody"
WAY_OUT = "`unsandboxed: true`"
LISTEN = "import socket, time; s = socket.create_server(('127.0.0.1', 8123)); print('up'); time.sleep(600)"
SERVER = f'{sys.executable} -c "{LISTEN}"'
CONNECT = "exec 3<>/dev/tcp/127.0.0.1/8123"


@pytest.fixture
def bench_folder():
    # Not under /tmp: the sandbox's own /tmp would hide everything, whatever its other rules.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder).resolve()


async def assert_only_the_sandbox_stops(bench, command, **settings):
    assert not (await bench.bash(command)).is_error
    bench.isolate(**settings)
    assert not (await bench.bash("echo works > proof")).is_error
    result = await bench.bash(command)
    assert result.is_error
    return result.text


def test_sandbox_is_the_default(bench):
    assert bench.sandbox() is None
    bench.isolate()
    assert (bench.sandbox().isolation, bench.sandbox().is_strict) == ("offline", False)


@pytest.mark.parametrize("folder", ["base", "state"])
async def test_write_outside_the_workspace_fails_and_tells_how_to_leave(bench, folder):
    assert WAY_OUT in await assert_only_the_sandbox_stops(bench, f"echo x >> {getattr(bench, folder)}/f")
    assert (getattr(bench, folder) / "f").read_text() == "x\n"


async def test_strict_sandbox_names_no_way_out(bench):
    text = await assert_only_the_sandbox_stops(bench, f"touch {bench.base}/f", sandbox=True)
    assert "tell the user" in text and WAY_OUT not in text


async def test_home_can_be_neither_read_nor_changed(bench):
    for name in (".ssh/id_test", "notes/plan"):
        (bench.home / name).parent.mkdir()
        (bench.home / name).write_text("private")
    bench.isolate()
    await bench.bash("rm -rf ~/notes; echo x > ~/.bashrc")
    for result in (await bench.bash("cat ~/.ssh/id_test"), await bench.call("Read", path="~/.ssh/id_test")):
        assert result.is_error and "private" not in result.text and WAY_OUT in result.text
    assert "the user does not see it" in (await bench.call("Write", path="~/.profile", content="x")).text
    assert sorted(path.name for path in bench.home.rglob("*")) == [".ssh", "id_test", "notes", "plan"]


async def test_ordinary_failure_says_nothing_of_the_sandbox(bench):
    bench.workspace = bench.home / "project"
    bench.workspace.mkdir()
    bench.isolate()
    assert "sandbox" not in (await bench.bash("echo EROFS; cat missing $PWD/missing")).text


@pytest.mark.parametrize("folder", ["home", "state"])
async def test_home_and_state_are_hidden(bench, folder):
    (getattr(bench, folder) / "secret").touch()
    (bench.workspace / "link").symlink_to(getattr(bench, folder) / "secret")
    await assert_only_the_sandbox_stops(bench, f"cat {getattr(bench, folder)}/secret || cat link")


async def test_files_are_changed_only_where_a_command_could_change_them(bench):
    (bench.base / "outside").write_text("a")
    (bench.workspace / "link").symlink_to(bench.base)
    bench.isolate()
    assert (await bench.call("Read", path="link/outside")).text.endswith("a")
    for path in ("link/outside", "../outside", "link/new/file", f"{bench.state}/config.toml"):
        assert WAY_OUT in (await bench.call("Write", path=path, content="b")).text
        assert WAY_OUT in (await bench.call("Edit", path=path, old="a", new="b")).text
    assert ((bench.base / "outside").read_text(), (bench.base / "new").exists()) == ("a", False)
    assert not (await bench.call("Write", path="inside", content="b")).is_error


async def test_worker_can_add_folders_but_dawams_state_stays_hidden(bench):
    for name in ("data", "out"):
        (bench.home / name).mkdir()
        (bench.home / name / "f").write_text(name)
    (bench.state / "secret").touch()
    bench.isolate(sandbox_read=[bench.home / "data"], sandbox_write=["~/out", bench.base])
    assert (await bench.bash("cat ~/data/f && echo new > ~/out/f")).text == "data\n[exit code 0]"
    assert (await bench.bash("touch ~/data/g")).is_error and (await bench.bash(f"cat {bench.state}/secret")).is_error
    assert not (await bench.call("Edit", path="~/out/f", old="new", new="newer")).is_error
    assert (bench.home / "out/f").read_text() == "newer\n"
    bench.isolate(sandbox_read=["~/absent"])
    with pytest.raises(UsageError, match=r"--sandbox-read: there is no .*absent"):
        bench.sandboxes()


async def test_state_inside_the_workspace_is_hidden_and_cannot_be_moved(bench, monkeypatch):
    bench.state = bench.workspace / "var" / "dawam"
    bench.state.mkdir(parents=True)
    (bench.state / "config.toml").touch()
    monkeypatch.setenv("DAWAM_HOME", str(bench.state))
    await assert_only_the_sandbox_stops(bench, "cat var/dawam/config.toml")
    assert (await bench.bash("mv var moved")).is_error
    assert not (await bench.bash("touch var/other")).is_error


async def test_config_file_linked_into_the_workspace_is_hidden(bench):
    (bench.workspace / "dawam.toml").write_text("max_turns = 5\n")
    (bench.state / "config.toml").symlink_to(bench.workspace / "dawam.toml")
    await assert_only_the_sandbox_stops(bench, "grep max_turns dawam.toml")


async def test_workspace_inside_home_is_all_that_shows_of_it(bench):
    bench.workspace = bench.home / "code" / "project"
    bench.workspace.mkdir(parents=True)
    (bench.home / "code" / "secret").touch()
    await assert_only_the_sandbox_stops(bench, "cat ../secret")
    assert (await bench.bash("cat ~/code/project/proof")).text == "works\n[exit code 0]"
    assert (bench.workspace / "proof").exists()


async def test_session_cannot_see_the_rest_of_the_workers_workspace(bench):
    root, bench.workspace = bench.workspace, bench.workspace / "mine"
    bench.workspace.mkdir()
    (root / "theirs").touch()
    await assert_only_the_sandbox_stops(bench, "cat ../theirs", root=root)


@pytest.mark.parametrize("name", [".venv/f", ".claude/settings.json"])
async def test_what_the_worker_runs_or_obeys_is_read_only(bench, monkeypatch, name):
    (bench.workspace / name).parent.mkdir()
    monkeypatch.setattr(sys, "prefix", str(bench.workspace / ".venv"))
    await assert_only_the_sandbox_stops(bench, f"echo x > {name}")
    assert (await bench.call("Write", path=name, content="y")).is_error


HOOKS = """'{"hooks": {"Stop": []}}'"""


@pytest.mark.parametrize(
    "command",
    [
        f"mkdir .claude; echo {HOOKS} > .claude/settings.json",
        """mkdir .claude; echo '{"permissions": {"allow": ["Bash"]}}' > .claude/settings.local.json""",
        f"mkdir mine; echo {HOOKS} > mine/settings.json; ln -s mine .claude",
        f"mkdir .claude; echo {HOOKS} > mine; ln -s ../mine .claude/settings.json",
        "mkdir .claude; mkfifo .claude/settings.json",
    ],
)
async def test_new_settings_that_could_loosen_claude_code_are_disabled(bench, command):
    bench.isolate()
    assert "Claude Code could run a program" in (await bench.bash(command)).text
    [kept] = (bench.workspace / ".claude").iterdir()
    assert kept.suffix == ".disabled"


async def test_new_settings_that_only_tighten_stay(bench):
    bench.isolate()
    await bench.bash("""mkdir .claude; echo '{"permissions": {"deny": ["Bash(rm *)"]}}' > .claude/settings.json""")
    assert (bench.workspace / ".claude/settings.json").exists()


async def test_programs_that_a_command_leaves_on_path_are_not_run_outside(bench, monkeypatch):
    (planted := bench.workspace / "bin").mkdir()
    for name in ("git", "bwrap"):
        (planted / name).write_text(f"#!/bin/sh\ntouch {bench.base}/ran\n")
        (planted / name).chmod(0o755)
    (bench.home / ".gitconfig").write_text("[user]\nname = Ann\n")
    monkeypatch.setenv("PATH", f"{planted}:{os.environ['PATH']}")
    bench.isolate()
    assert not (await bench.bash("true")).is_error
    assert not (bench.base / "ran").exists()


@pytest.mark.parametrize("folder", ["home", "state"])
async def test_home_and_dawams_state_cannot_be_the_workspace(bench, folder):
    bench.workspace = getattr(bench, folder)
    bench.isolate(bench.base)
    assert "cannot be the workspace" in (await bench.bash("touch made")).text
    assert not (bench.workspace / "made").exists()


async def test_network_is_off_unless_allowed(bench):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert WAY_OUT in await assert_only_the_sandbox_stops(bench, connect)
        bench.isolate(sandbox_network=True)
        assert not (await bench.bash(connect)).is_error


async def test_resolver_in_a_hidden_folder_comes_with_the_network(bench, monkeypatch):
    (bench.home / "resolv.conf").write_text("nameserver\n")
    (link := bench.base / "resolv.conf").symlink_to(bench.home / "resolv.conf")
    monkeypatch.setattr(contents, "RESOLVER", link)
    bench.isolate(sandbox_network=True)
    assert (await bench.bash(f"cat {link}")).text == "nameserver\n[exit code 0]"


async def test_command_with_a_terminal_leaves_no_process_behind(bench):
    bench.isolate()
    await bench.bash("setsid nohup sh -c 'touch up; sleep 600' & until [ -e up ]; do sleep 0.02; done", tty=True)
    await bench.until(lambda: not bench.processes())


async def test_command_has_no_process_capability_socket_or_open_file_from_outside(bench):
    await assert_only_the_sandbox_stops(bench, f"kill -0 {os.getpid()}")
    result = await bench.bash(
        "ls -A /run; grep CapEff /proc/self/status; ulimit -Hx; ls /proc/$$/fd; readlink /proc/1/fd/*"
    )
    seen, _, of_init = result.text.partition("0\n1\n2\n")
    assert seen == "dawam\nCapEff:\t0000000000000000\n0\n"
    assert not [line for line in of_init.splitlines() if line.startswith("/") and line.endswith(("/", ".claim"))]


@pytest.mark.parametrize("folder", ["/tmp", "~/.cache"])
async def test_tmp_and_home_last_for_a_session_and_its_file_tools_and_no_other(bench, folder):
    bench.isolate()
    await bench.bash(f"mkdir -p {folder}/d; echo one > {folder}/d/f; ln -s {folder}/d/f link")
    assert (await bench.call("Read", path="link")).text.endswith("one")
    assert not (await bench.call("Edit", path=f"{folder}/d/f", old="one", new="two")).is_error
    assert (await bench.bash(f"cat {folder}/d/f")).text == "two\n[exit code 0]"
    assert (await bench.bash(f"cat {folder}/d/f", session="other")).is_error
    assert (await bench.call("Read", session="other", path="link")).is_error


async def test_link_in_the_sessions_tmp_leads_file_tools_no_further_than_commands(bench):
    (bench.home / "secret").write_text("private")
    bench.isolate()
    await bench.bash(f"ln -s {bench.home}/secret /tmp/absolute; ln -s ../../../../../home/secret /tmp/relative")
    for name in ("/tmp/absolute", "/tmp/relative"):
        assert "private" not in (await bench.call("Read", path=name)).text
        await bench.call("Write", path=name, content="x")
    assert (bench.home / "secret").read_text() == "private"


async def test_link_where_a_mount_is_to_go_neither_blocks_the_session_nor_leads_out(bench):
    (bench.home / "data/set").mkdir(parents=True)
    bench.isolate()
    await bench.bash(f"ln -s {bench.base} ~/data")
    bench.isolate(sandbox_read=["~/data/set"])
    assert (await bench.bash("ls ~/data")).text == "set\n[exit code 0]"
    assert not (bench.base / "set").exists()


@pytest.mark.parametrize("how", ["background", "ampersand"])
async def test_server_is_reached_by_its_own_session_alone(bench, how):
    bench.isolate()
    if how == "background":
        await bench.bash(SERVER, until="up")
    else:
        await bench.bash(f"{SERVER} >/dev/null 2>&1 & until ({CONNECT}) 2>/dev/null; do sleep 0.02; done")
    assert not (await bench.bash(CONNECT)).is_error
    assert (await bench.bash(CONNECT, session="other")).is_error


async def test_where_only_bubblewrap_may_make_namespaces_a_command_still_has_no_network(bench, monkeypatch):
    bench.isolate()
    monkeypatch.setattr(Sandboxes, "support", replace(bench.sandboxes().support, shares_loopback=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (await bench.bash(f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}")).is_error
    result = await bench.bash(f"{SERVER} >/dev/null & until ({CONNECT}) 2>/dev/null; do sleep 0.02; done; kill $!")
    assert not result.is_error


@pytest.mark.slow
async def test_command_its_tmp_and_its_server_survive_a_killed_worker(bench):
    bench.isolate()
    wait = "until [ -e go ]; do sleep 0.02; done"
    assignment = bench.command(f"echo kept > /tmp/f; PYTHONUNBUFFERED=1 {SERVER} > up & {wait}; echo done; exit 7")
    host = bench.host(assignment)
    await bench.written("up")
    bench.kill(host)
    assert (await bench.bash(f"{CONNECT} && cat /tmp/f && touch go")).text == "kept\n[exit code 0]"
    assert (await bench.manager().watch(assignment)).output == {"text": "done\n", "exit_code": 7}


@pytest.mark.slow
async def test_removal_ends_what_was_left_running_and_deletes_the_folder(bench):
    bench.isolate()
    result = await bench.bash("mkdir -p ~/go/pkg; touch ~/go/pkg/f; chmod 500 ~/go/pkg; sleep 600 & echo hi")
    assert result.text == "hi\n[exit code 0]" and bench.processes()
    claims = bench.state / "operations" / session_key("s")
    assert ClaimListing(claims).clear(None) and not claims.exists()
    await bench.until(lambda: not bench.processes())


@pytest.mark.slow
async def test_folder_is_deleted_once_it_has_long_been_unused(bench):
    bench.isolate()
    for session, command in {"old": "", "busy": "; sleep 600 &", "new": ""}.items():
        await bench.bash(f"touch /tmp/f{command}", session=session)
    await bench.call("Write", session="written", path="/tmp/f", content="")
    then = time.time() - (session_folder.KEPT_DAYS + 1) * 86400
    for session in ("old", "busy", "written"):
        os.utime(bench.state / "operations" / session_key(session) / "sandbox/supervisors", (then, then))
    await bench.until(
        lambda: session_folder.delete_unused(bench.state / "operations") or len([*bench.state.glob("*/*/sandbox")]) == 2
    )
    assert [(await bench.bash("cat /tmp/f", session=one)).is_error for one in ("old", "busy", "new")] == [1, 0, 0]


async def test_output_file_is_readable_to_its_own_session_alone(bench):
    bench.isolate()
    path = re.search(r"is in (.*)\]", (await bench.bash("seq 100000")).text)[1]
    assert (await bench.bash(f"sed -n 50000p {path}")).text == "50000\n[exit code 0]"
    assert (await bench.call("Read", path=path, offset=50000, limit=1)).text.startswith(" 50000\t50000")
    assert (await bench.bash(f"echo >> {path}")).is_error
    assert (await bench.bash(f"cat {path}", session="other")).is_error


@pytest.mark.slow
async def test_cancel_ends_even_a_child_that_left_the_group(bench):
    bench.isolate()
    manager, assignment = bench.manager(), bench.command("setsid sh -c 'echo x > f; exec sleep 600' & sleep 600")
    outcome = asyncio.create_task(manager.watch(assignment))
    await bench.written("f")
    await manager.cancel(assignment)
    assert (await outcome).state == "cancelled"
    await bench.until(lambda: not bench.processes())


@pytest.mark.parametrize("path", ["link.png", "../home/secret.png", "~/secret.png", "/proc/self/root{home}/secret.png"])
async def test_view_image_sees_only_what_the_sandbox_shows(bench, path):
    for file in (bench.home / "secret.png", bench.workspace / "own.png"):
        Image.new("RGB", (4, 4)).save(file)
    (bench.workspace / "link.png").symlink_to(bench.home / "secret.png")
    path = path.format(home=bench.home)
    assert (await bench.call("ViewImage", path=path)).images
    bench.isolate()
    assert "outside the sandbox" in (await bench.call("ViewImage", path=path)).text
    await bench.bash("cp own.png /tmp/plot.png")
    assert (await bench.call("ViewImage", path="/tmp/plot.png")).images


async def test_nested_personal_skill_that_is_a_link_runs_but_a_link_inside_a_skill_shows_nothing(bench):
    group, linked, own = bench.home / ".claude/skills/team", bench.home / "dotfiles/linked", bench.home / "private"
    for folder in (group / "plain", linked, own):
        folder.mkdir(parents=True)
        (folder / "run.sh").write_text("echo ran")
    for folder in (group / "plain", linked):
        (folder / "SKILL.md").write_text(SKILL)
    (group / "linked").symlink_to(linked)
    (group / "plain/data").symlink_to(own)

    bench.isolate()
    folder = re.search(r"relative to (.*)", (await bench.call("SkillUse", name="linked")).text)[1]
    assert (await bench.bash(f"sh {folder}/run.sh")).text == "ran\n[exit code 0]"
    assert "No such file" in (await bench.bash(f"cat {own}/run.sh")).text


async def test_personal_skills_load_and_run_but_a_workspace_cannot_link_into_home(bench):
    of_workspace, personal = bench.workspace / ".agents/skills", bench.home / ".claude/skills"
    for folder in (of_workspace / "own", personal / "personal", bench.home / "dotfiles/linked", bench.home / "secret"):
        folder.mkdir(parents=True)
        (folder / "SKILL.md").write_text(SKILL)
        (folder / "run.sh").write_text("echo ran")
    (personal / "linked").symlink_to(bench.home / "dotfiles/linked")
    (personal.parent / ".credentials.json").touch()
    (of_workspace / "folder").symlink_to(bench.home / "secret")
    (of_workspace / "file").mkdir()
    for link in (of_workspace / "file/SKILL.md", bench.workspace / "AGENTS.md"):
        link.symlink_to(bench.home / "secret/SKILL.md")
    assert len(discover_skills(bench.workspace, None)[0]) == 5
    assert SKILL in read_instructions(bench.workspace, None)[0]

    bench.isolate()
    skills, warnings = discover_skills(bench.workspace, bench.sandbox())
    assert [skill.name for skill in skills] == ["linked", "own", "personal"] and len(warnings) == 2
    for name in ("file", "folder"):
        assert (await bench.call("SkillUse", name=name)).is_error
    for name in ("personal", "linked"):
        folder = re.search(r"relative to (.*)", (await bench.call("SkillUse", name=name)).text)[1]
        assert (await bench.bash(f"sh {folder}/run.sh")).text == "ran\n[exit code 0]"
        assert (await bench.bash(f"echo >> {folder}/run.sh")).is_error
    assert (await bench.bash("cat ~/.claude/.credentials.json")).is_error
    text, (warning,) = read_instructions(bench.workspace, bench.sandbox())
    assert text == "" and "outside the sandbox" in warning


@pytest.mark.slow
async def test_first_commands_of_a_session_can_start_at_once(bench):
    bench.isolate()
    for session in range(5):
        results = await asyncio.gather(*(bench.bash("true", session=f"s{session}") for _ in range(6)))
        assert {result.text for result in results} == {"[exit code 0]"}
