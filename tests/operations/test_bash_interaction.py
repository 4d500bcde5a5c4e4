"""Reading and typing into commands that run, with real processes and terminals."""

import asyncio
import sys

import psutil
import pytest

from dawam.activities.tools.bash import executors
from dawam.translators.tools.bash import BashTranslator
from support.sandbox import needs_sandbox


class Running:
    """Each step has a manager of its own, as if a worker had died before it."""

    def __init__(self, bench, command, **arguments):
        self.bench = bench
        (work,) = BashTranslator().translate({"command": command, **arguments})
        self.assignment = bench.assign(**work.model_dump())

    async def result(self, **fields):
        outcome = await self.bench.manager().watch(self.assignment.model_copy(update=fields))
        return BashTranslator().format([outcome]).text

    async def end(self):
        return await self.result(in_background=True)

    async def look(self):
        return (await self.bench.manager().watch(self._about("dawam/bash-output"))).output

    async def type(self, text, times=1):
        assignment = self._about("dawam/bash-input", input=text)
        outcomes = [await self.bench.manager().watch(assignment) for _ in range(times)]
        return outcomes[-1].output or outcomes[-1].error

    async def wait_for_text(self, text):
        assert await self.bench.manager().output_buffer(self.assignment).wait_for_text(text, 30)

    def _about(self, type, **fields):
        return self.bench.assign(type, **fields).model_copy(update={"subject": self.assignment.operation.id})


def gate(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


@pytest.mark.slow
async def test_each_piece_of_output_is_reported_once_from_the_first_result_to_the_exit(bench):
    command = f"echo one; sleep 0.1; echo Ready; {gate('a')}; echo two; {gate('b')}; echo three; exit 3"
    server = Running(bench, command, background=True, until="Ready")
    assert (
        await server.result() == await server.result() == "one\nReady\n[still running in the background as call00001]"
    )
    assert await server.look() == "[still running, with no new output]"
    assert "no terminal" in await server.type("x")
    (bench.workspace / "a").touch()
    await server.wait_for_text("two")
    assert await server.look() == "two\n[still running]"
    (bench.workspace / "b").touch()
    assert await server.end() == "three\n[exit code 3]"
    assert "has ended" in await server.look()


async def test_command_that_ends_before_its_text_gives_a_plain_result(bench):
    assert await Running(bench, "echo in use; exit 1", until="Ready").result() == "in use\n[exit code 1]"


async def test_text_that_never_comes_is_waited_for_only_so_long(bench, monkeypatch):
    monkeypatch.setattr(executors, "UNTIL_SECONDS", 0.1)
    server = Running(bench, "sleep 600", background=True, until="Ready")
    assert "has not come in 0.1 s; still running" in await server.result()
    assert (await bench.manager().cancel(server.assignment)).state == "cancelled"


async def test_latest_output_can_be_read_after_the_file_is_full_and_python_buffers_none(bench):
    program = "import time; print(('x' * 99 + chr(10)) * 120_000 + 'Ready'); time.sleep(600)"
    server = Running(bench, f'{sys.executable} -c "{program}"', background=True, until="Ready")
    text = await server.result()
    assert text.startswith("[11970") and text.endswith("x\nReady\n[still running in the background as call00001]")
    assert bench.manager().output_buffer(server.assignment).latest_lines().endswith("x\nReady")


@pytest.mark.slow
@pytest.mark.parametrize("is_sandboxed", [False, pytest.param(True, marks=needs_sandbox)])
async def test_input_is_typed_once_and_ctrl_c_reaches_only_the_command(bench, is_sandboxed):
    bench.isolate(sandbox=is_sandboxed)
    command = (
        'trap "echo caught" INT; [ -t 0 ] && echo Ready; while read -r x || [ $? -gt 128 ]; do echo "$x" >> got; done'
    )
    repl = Running(bench, command, background=True, until="Ready", tty=True)
    await repl.result()
    assert await repl.type("héllo $(x)\n", times=2) == "héllo $(x)\n[still running]"
    await repl.type("\x03")
    await repl.wait_for_text("caught")
    await repl.type("\x04")
    assert (await repl.end()).endswith("[exit code 0]")
    assert (bench.workspace / "got").read_text().strip() == "héllo $(x)"
    assert "Not typed" in await repl.type("late")


@pytest.mark.slow
async def test_cancel_ends_the_jobs_of_an_interactive_shell(bench):
    shell = Running(bench, "PS1=Ready bash --norc -i", background=True, until="Ready", tty=True)
    await shell.result()
    await shell.type("echo st''arted; sleep 600\n")
    await shell.wait_for_text("started")
    await asyncio.wait_for(bench.manager().cancel(shell.assignment), 30)
    await bench.until(lambda: not bench.processes())


@needs_sandbox
async def test_shell_from_before_the_sandbox_takes_no_input(bench):
    shell = Running(bench, "echo Ready; cat", background=True, until="Ready", tty=True)
    await shell.result()
    bench.isolate()
    assert "outside the sandbox" in await shell.type("x\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("tty", [False, True])
async def test_cancel_also_ends_the_jobs_that_have_a_process_group_of_their_own(bench, tty):
    command = "set -m; sleep 600 & timeout 600 sh -c 'echo Ready; exec sleep 600'"
    server = Running(bench, command, until="Ready", tty=tty)
    await server.result()
    assert (await bench.manager().cancel(server.assignment)).state == "cancelled"
    assert "sleep" not in [process.name() for process in bench.processes()]


async def test_commands_go_on_when_the_fork_server_is_killed(bench):
    running = asyncio.create_task(bench.bash("echo > up; until [ -e go ]; do sleep 0.02; done; echo done"))
    await bench.written("up")
    (server,) = [one for one in psutil.Process().children() if "fork_server" in " ".join(one.cmdline())]
    server.kill()
    await bench.until(lambda: server.status() == psutil.STATUS_ZOMBIE)
    assert not (await bench.bash("touch go")).is_error
    assert (await running).text == "done\n[exit code 0]"


@pytest.mark.parametrize("tty", [False, True])
async def test_warning_among_progress_frames_reaches_the_result(bench, tty):
    frames = r"printf '\r\033[K\033[32mdownloading a rather large file, part %d\033[0m' {1..3000}"
    result = await bench.bash(rf"{frames}; printf '\nwarning\n'; {frames}", tty=tty)
    last = "downloading a rather large file, part 3000"
    assert result.text == f"{last}\nwarning\n{last}\n[exit code 0]"


@pytest.mark.slow
async def test_until_and_looks_and_live_lines_read_what_a_terminal_shows(bench):
    first = r"printf '\033]0;Ready on 80\a'; sleep 0.9; printf 'Ready on \033[1m80\033[0m\na 0%%\nb 0%%'"
    frames = r"printf '\nwarning\n'; printf 'a rather long frame %d\r' {1..3000}"
    command = rf"{first}; {gate('a')}; printf '\b\b9%%'; {gate('b')}; {frames}; {gate('c')}; printf '\033[Kend'"
    server = Running(bench, command, until="Ready on 80")
    output_buffer = bench.manager().output_buffer(server.assignment)
    assert await server.result() == "Ready on 80\na 0%\nb 0%\n[still running in the background as call00001]"
    (bench.workspace / "a").touch()
    await bench.until(lambda: output_buffer.latest_lines() == "Ready on 80\na 0%\nb 9%")
    assert await server.look() == "b 9%\n[still running]"
    (bench.workspace / "b").touch()
    await bench.until(lambda: output_buffer.latest_lines().endswith("b 9%\nwarning\na rather long frame 3000"))
    assert await server.look() == "\nwarning\na rather long frame 3000\n[still running]"
    (bench.workspace / "c").touch()
    assert await server.end() == "end\n[exit code 0]"


@pytest.mark.slow
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_newline_is_the_enter_key_for_a_program_that_reads_single_keys(bench, newline):
    program = "import os, tty; tty.setraw(0); print('Ready'); print(os.read(0, 99)); os.read(0, 1)"
    prompt = Running(bench, f'{sys.executable} -c "{program}"', until="Ready", tty=True)
    await prompt.result()
    await prompt.type(f"a{newline}b{newline}")
    await prompt.wait_for_text(r"b'a\rb\r'")
