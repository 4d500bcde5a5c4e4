import asyncio
import re
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from dawam.translators.base import InvalidCallError
from dawam.translators.tools.bash import MAX_COMMAND_BYTES, BashTranslator

WAIT_FOR_GO = "until [ -e go ]; do sleep 0.02; done"


def text_of(outcome):
    return BashTranslator().format([outcome]).text


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("true", "[exit code 0]"),
        ("echo out; echo err >&2; printf end; exit 7", "out\nerr\nend\n[exit code 7]"),
        ("kill -9 $$", "[exit code 137]"),
        ("kill 0", "[exit code 143]"),
        ("yes | head -1", "y\n[exit code 0]"),
        ("cat <<'EOF'\n  $a \\n é\nEOF", "  $a \\n é\n[exit code 0]"),
        ("cat\necho after", "after\n[exit code 0]"),
        ("exec >&- 2>&-; sleep 0.05; exit 3", "[exit code 3]"),
        (r"printf 'a\0b\377'", "a\ufffdb\ufffd\n[exit code 0]"),
        ("kill $PPID; echo reported", "reported\n[exit code 0]"),
    ],
)
async def test_result_is_the_output_and_the_exit_code(bench, command, text):
    result = await bench.bash(command)
    assert (result.text, result.is_error) == (text, not text.endswith("code 0]"))


async def test_command_runs_in_the_workspace(bench):
    assert (await bench.bash("pwd")).text == f"{bench.workspace}\n[exit code 0]"


async def test_missing_workspace_is_named(bench):
    bench.workspace.rmdir()
    result = await bench.bash("true")
    assert result.is_error and f"{bench.workspace} is not a folder" in result.text


async def test_command_of_the_largest_size_runs(bench):
    frame = "wc -c <<'EOF'\n{}\nEOF"
    size = MAX_COMMAND_BYTES - len(frame.format(""))
    assert (await bench.bash(frame.format("x" * size))).text.split()[0] == str(size + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"command": "é" * (MAX_COMMAND_BYTES // 2 + 1)}, f"longer than {MAX_COMMAND_BYTES} bytes"),
        ({"command": "echo a\0b"}, "NUL"),
        ({"command": "ls", "timeout": 0}, "timeout"),
        ({"cmd": "ls"}, "command"),
    ],
)
def test_wrong_call_is_refused(arguments, message):
    with pytest.raises(InvalidCallError, match=message):
        BashTranslator().translate(arguments)


async def test_there_is_no_terminal(bench):
    result = await bench.bash("[ -t 0 -o -t 1 ] && echo terminal; read -r line </dev/tty")
    assert result.is_error and "terminal\n" not in result.text


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
async def test_bare_git_commit_opens_no_editor(bench, monkeypatch):
    monkeypatch.setenv("GIT_EDITOR", "sleep 600;:")
    result = await bench.bash("git init -q; touch f; git add f; git -c user.name=a -c user.email=a@b.test commit")
    assert result.is_error and "-m" in result.text


async def test_credentials_and_dotenv_stay_out_of_the_environment(bench, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-canary")
    monkeypatch.setenv("ORDINARY", "kept")
    (bench.workspace / ".env").write_text("FROM_DOTENV=1\n")
    await bench.bash("env > seen")
    seen = (bench.workspace / "seen").read_text()
    assert "ORDINARY=kept" in seen and "made-up-canary" not in seen and "FROM_DOTENV" not in seen


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such a name")
async def test_file_name_that_is_not_utf8_comes_as_valid_text(bench):
    assert (await bench.bash(r"touch $'caf\351'; echo caf*")).text == "caf\ufffd\n[exit code 0]"


@pytest.mark.parametrize(
    "child", ["sleep 600", f"{shlex.quote(sys.executable)} -c 'import os, time; os.setsid(); time.sleep(600)'"]
)
async def test_child_that_holds_the_output_open_does_not_hold_the_result(bench, child):
    assert (await bench.bash(f"{child} & echo $! > pid; echo hi")).text == "hi\n[exit code 0]"
    assert psutil.pid_exists(int(await bench.written("pid")))


async def test_child_that_keeps_printing_lives_on_after_the_result(bench):
    result = await bench.bash("(until [ -e go ]; do echo tick; done; seq 100000 && echo alive > f) & echo hi")
    assert result.text.endswith("[exit code 0]")
    (bench.workspace / "go").touch()
    assert await bench.written("f") == "alive\n"
    await bench.until(lambda: not bench.processes())


async def test_long_output_gives_head_tail_omitted_size_and_the_file(bench):
    whole = "".join(f"{number}\n" for number in range(1, 100_001))
    text = (await bench.bash("seq 1 100000")).text.removesuffix("[exit code 0]")
    head, omitted, total, path, tail = re.split(r"\[(\d+) of (\d+) bytes omitted. All of it is in (.*)\]\n", text)
    assert whole.startswith(head) and whole.endswith("\n" + tail)
    assert len(head) + int(omitted) + len(tail) == int(total) == len(whole)
    assert 25_000 < len(text) < 31_000
    assert Path(path).read_text() == whole


async def test_emoji_across_the_cut_leaves_valid_text(bench):
    text = (await bench.bash("printf a; for i in {1..10000}; do printf 😀; done; printf b")).text
    assert text.startswith("a😀") and text.endswith("😀b\n[exit code 0]")
    assert "\ufffd" in text and len(text.encode()) < 31_000


@pytest.mark.slow
async def test_flood_of_output_takes_bounded_memory_and_disk(bench):
    command = f"echo first; head -c 200000000 /dev/zero; echo $PPID > pid; {WAIT_FOR_GO}; echo last"
    call = asyncio.create_task(bench.bash(command))
    assert psutil.Process(int(await bench.written("pid"))).memory_info().rss < 50_000_000
    (bench.workspace / "go").touch()
    text = (await call).text
    assert text.startswith("first\n") and text.endswith("last\n[exit code 0]")
    assert "of 200000011 bytes omitted" in text and "\0" not in text and len(text.encode()) < 31_000
    (kept,) = bench.state.rglob("*.txt")
    assert kept.stat().st_size < 10_001_000 and kept.read_bytes().endswith(b"last\n")


async def test_timeout_ends_the_command_and_keeps_its_output(bench):
    result = await bench.bash("echo so far; sleep 600", timeout=0.5)
    assert (result.text, result.is_error) == ("so far\n[Timed out after 0.5 s.]", True)
    await bench.until(lambda: not bench.processes())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "last_words"), [("trap 'echo tidied; exit' TERM", "tidied\n"), ("trap '' TERM", "")]
)
async def test_cancel_ends_the_whole_process_group(bench, prelude, last_words):
    manager = bench.manager()
    assignment = bench.command(f"{prelude}; echo so far; (echo x > f; exec sleep 600) & wait")
    waiter = asyncio.create_task(manager.watch(assignment))
    await bench.written("f")
    outcome = await manager.cancel(assignment)
    assert (outcome.state, text_of(outcome)) == ("cancelled", f"so far\n{last_words}[Cancelled while it ran.]")
    assert await waiter == outcome
    await bench.until(lambda: not bench.processes())


@pytest.mark.slow
@pytest.mark.parametrize("ends_unwatched", [False, True])
async def test_command_survives_a_killed_worker_and_runs_once(bench, ends_unwatched):
    assignment = bench.command(f"echo before; echo x >> f; {WAIT_FOR_GO}; echo after; exit 7")
    host = bench.host(assignment)
    await bench.written("f")
    bench.kill(host)
    if ends_unwatched:
        (bench.workspace / "go").touch()
        await bench.until(lambda: not bench.processes())
    else:
        asyncio.get_running_loop().call_later(0.2, (bench.workspace / "go").touch)
    assert text_of(await bench.manager().watch(assignment)) == "before\nafter\n[exit code 7]"
    assert await bench.written("f") == "x\n"


async def test_command_survives_closing_its_manager(bench):
    manager, assignment = bench.manager(), bench.command(f"echo x >> f; {WAIT_FOR_GO}; echo done")
    waiter = asyncio.create_task(manager.watch(assignment))
    await bench.written("f")
    waiter.cancel()
    await manager.aclose()
    asyncio.get_running_loop().call_later(0.2, (bench.workspace / "go").touch)
    assert text_of(await bench.manager().watch(assignment)) == "done\n[exit code 0]"
    assert await bench.written("f") == "x\n"


async def test_command_killed_with_its_worker_is_lost_and_not_run_again(bench):
    assignment = bench.command("echo so far; echo $PPID > pid; echo x >> f; exec sleep 600")
    host = bench.host(assignment)
    await bench.until(lambda: any(path.stat().st_size for path in bench.state.rglob("*.txt")))
    await bench.written("f")
    bench.kill(host)
    supervisor = psutil.Process(int(await bench.written("pid")))
    for process in [supervisor, *supervisor.children()]:
        process.kill()
    outcome = await bench.manager().watch(assignment)
    assert outcome.state == "lost" and text_of(outcome).startswith("so far\n[Outcome unknown")
    assert await bench.written("f") == "x\n"


async def test_killed_supervisor_does_not_hang_the_waiter(bench):
    assert "Outcome unknown" in (await bench.bash("kill -9 $PPID; sleep 600")).text


@pytest.mark.slow
async def test_timeout_holds_with_no_worker_alive(bench):
    assignment = bench.command("echo x > f; sleep 600", timeout=1)
    host = bench.host(assignment)
    await bench.written("f")
    bench.kill(host)
    await bench.until(lambda: not bench.processes())
    assert text_of(await bench.manager().watch(assignment)) == "[Timed out after 1 s.]"


@pytest.mark.slow
async def test_next_worker_can_cancel_the_command_of_a_dead_one(bench):
    assignment = bench.command("echo x > f; sleep 600")
    host = bench.host(assignment)
    await bench.written("f")
    bench.kill(host)
    assert (await bench.manager().cancel(assignment)).state == "cancelled"
    await bench.until(lambda: not bench.processes())


@pytest.mark.slow
async def test_more_commands_than_pool_threads_run_at_once(bench):
    manager = bench.manager()
    commands = [bench.command(f"echo >> f; until [ -e go ]; do sleep 0.5; done; echo {n}") for n in range(40)]
    waiters = asyncio.gather(*map(manager.watch, commands))
    await bench.written("f")
    await bench.until(lambda: (bench.workspace / "f").stat().st_size == 40)
    (bench.workspace / "go").touch()
    assert [text_of(outcome) for outcome in await waiters] == [f"{n}\n[exit code 0]" for n in range(40)]


async def test_closing_in_a_burst_of_starts_loses_and_repeats_none(bench):
    commands = [bench.command(f"echo {n} >> f") for n in range(30)]
    manager = bench.manager()
    waiters = asyncio.gather(*map(manager.watch, commands), return_exceptions=True)
    await bench.written("f")
    await manager.aclose()
    await waiters
    outcomes = await asyncio.gather(*map(bench.manager().watch, commands))
    assert {outcome.state for outcome in outcomes} == {"completed"}
    assert sorted(map(int, (await bench.written("f")).split())) == list(range(30))
