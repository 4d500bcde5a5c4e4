"""`dawam run` in a script."""

import json
import shlex
import signal
import sys

import psutil
import pytest

from support.hosts import calling
from support.obedient import WAIT
from support.provider import Call, Say, bash
from support.rig import until
from support.sandbox import HAS_SANDBOX

TOOLS = '''
from dawam import tool

@tool
def colour() -> str:
    """The colour."""
    return "teal"
'''


@pytest.mark.slow
async def test_stdin_json_and_a_redelivered_input(rig, inline):
    arguments = ("--session", rig.session, "--input-id", "evt-1")
    run = await rig.dawam("run", "-", *arguments, "--json", stdin="say \x1b[2J مرحبا 你好")
    items = [json.loads(line) for line in run.out.splitlines()]
    assert run.code == 0
    assert [(item["seq"], item["kind"]) for item in items] == [(item.seq, item.kind) for item in await rig.items()]
    assert [item["text"] for item in items if item["kind"] == "answer"] == ["\x1b[2J مرحبا 你好"]

    again = await inline("run", "say Something else", *arguments)
    assert (again.code, again.out) == (0, "\\u001b[2J مرحبا 你好\n")
    assert len(rig.provider.requests) == 1


@pytest.mark.slow
async def test_failure_and_limit_leave_a_session_that_goes_on_under_new_flags(rig):
    failed = await rig.dawam("run", "fail Out of credit", "--session", rig.session, "--deny", "Bash")
    assert (failed.code, failed.out) == (1, "")
    assert "Out of credit" in failed.err

    limited = await rig.dawam("run", "bash touch made", "--continue", "--max-turns", "1", "--ask", "ViewImage")
    assert (limited.code, limited.out) == (3, "")
    assert "\x1b" not in limited.err

    resumed = await rig.dawam("run", "--continue", "--model", "openai:other", "--system-prompt", "Be brief.")
    assert (resumed.code, "policy denies" in resumed.out) == (0, True)
    assert not (rig.workspace / "made").exists()
    last = rig.provider.requests[-1]
    assert (last.model, "Be brief." in last.system) == ("other", True)


@pytest.mark.slow
async def test_resume_from_another_folder_keeps_workspace_tools_and_any_sandbox(rig):
    (rig.workspace / "mine.py").write_text(TOOLS)
    sandboxed = HAS_SANDBOX
    flags = ("--tools", "mine:colour", "--expose", "colour,Bash", "--sandbox" if sandboxed else "--no-sandbox")
    assert (await rig.dawam("run", "say Hi", "--session", rig.session, *flags)).code == 0
    calls = [Call("colour"), bash("touch inside ../outside")]
    rig.provider.script = lambda seen: Say(calls=calls) if seen.turn == 1 else Say(seen.text)
    resumed = await rig.dawam("run", "Go", "--session", rig.session, cwd=rig.folder)
    assert "teal" in resumed.out
    assert (rig.workspace / "inside").exists()
    assert (rig.folder / "outside").exists() != sandboxed


@pytest.mark.slow
async def test_output_schema_gives_json_that_meets_it(rig):
    schema = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}
    (rig.workspace / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    rig.provider.script = [Say('{"total": "seven"}'), Say('{"total": 7}')]
    run = await rig.dawam("run", "Add up", "--output-schema", "schema.json")
    assert (run.code, json.loads(run.out)) == (0, {"total": 7})


@pytest.mark.slow
async def test_ctrl_c_ends_the_command_and_says_how_to_resume(rig):
    run = rig.spawn("run", f"bash {WAIT}", "--session", rig.session)
    await until((rig.workspace / "started").exists)
    shell = rig.shell()
    run.signal(signal.SIGINT)
    await run.ended()
    assert (run.code, run.out) == (130, "")
    assert run.err.endswith(f"To resume: dawam run --session {rig.session}\n")
    await until(lambda: not shell.is_running())
    assert (await rig.client.status(rig.session)).state == "closed"


@pytest.mark.slow
async def test_detached_task_is_finished_by_a_background_worker_that_then_ends(rig):
    run = await rig.dawam("run", f"bash {WAIT}", "--session", rig.session, "--detach")
    assert (run.code, run.out) == (0, f"{rig.session}\n")
    follow = rig.spawn("log", rig.session, "--follow")
    await until(lambda: "call00001" in follow.out)
    processes = psutil.process_iter(["cmdline"])
    [worker] = [one for one in processes if {"background-worker", rig.session} <= set(one.info["cmdline"] or ())]
    (rig.workspace / "go").touch()
    assert (await follow.ended()).code == 0
    assert "built-42" in follow.out
    assert follow.out.splitlines()[-1].split()[2] == "closed"
    await until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
async def test_without_a_terminal_it_prints_the_commands_that_answer_and_waits(rig, inline):
    run = rig.spawn("run", "bash touch made", "--session", rig.session, "--ask", "Bash")
    await until(lambda: f"dawam approve {rig.session} call00001" in run.err)
    assert "needs approval  call00001" in (await inline("status", rig.session)).out
    wrong = await inline("approve", rig.session, "call00009")
    assert (wrong.code, "Those that do: call00001" in wrong.err) == (2, True)
    assert (await inline("deny", rig.session, "call00001", "--reason", "Not on a Friday")).code == 0
    assert "Not on a Friday" in (await run.ended()).out
    assert not (rig.workspace / "made").exists()


@pytest.mark.slow
async def test_continue_finds_the_latest_session_of_this_folder_whoever_served_it(rig):
    (elsewhere := rig.folder / "elsewhere").mkdir()
    await rig.dawam("run", "say Local", "--session", f"{rig.session}-local")
    async with await rig.worker(workspace=elsewhere):
        await rig.dawam("run", "say Queued", "--session", rig.session, "--task-queue", rig.queue)
        run = await rig.dawam("run", "bash pwd", "--continue")
    assert f"Session {rig.session}\n" in run.err
    assert str(elsewhere) in run.out


@pytest.mark.slow
async def test_piped_text_is_left_unread_and_named_unless_it_is_asked_for(rig):
    run = f"{shlex.quote(sys.executable)} -P -m dawam run 'say Review this'"
    unasked = await rig.start("sh", "-c", f"echo a diff | {{ {run}; cat; }}").ended()
    assert (unasked.out, "--stdin" in unasked.err) == ("Review this\na diff\n", True)
    asked = await rig.start("sh", "-c", f"echo a diff | {run} --stdin").ended()
    assert "--stdin" not in asked.err
    assert rig.provider.requests[-1].new[-1].text == "say Review this\n\na diff\n"


@pytest.mark.slow
async def test_traceback_of_a_tool_goes_to_a_file_that_the_terminal_names(rig):
    (rig.workspace / "mine.py").write_text(TOOLS.replace('return "teal"', 'raise OSError("no db://me:hunter2@db")'))
    rig.provider.script = calling(Call("colour"))
    run = await rig.dawam("run", "Go", "--tools", "mine:colour")
    (log,) = (rig.home / "sessions").glob("*.log")
    assert "colour raised OSError" in run.err and str(log) in run.err
    assert 'mine.py", line' in log.read_text()
    assert "hunter2" not in run.err + log.read_text()
