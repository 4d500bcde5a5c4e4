"""Questions, waits and subagents in `run` and `chat`."""

import json
import re
import signal

import psutil
import pytest

from dawam.frontends.cli.render.feed import Feed, in_progress_lines
from dawam.frontends.cli.render.timeline import chart
from dawam.session.state import State
from support.obedient import WAIT, obedient
from support.provider import Call, Say, bash
from support.rig import until
from support.simulation import call
from support.tree import Tree, agent

ODD = "\x1b]2;owned\x07 [red]markup[/red]"
SHOWN = "\\u001b]2;owned\\u0007 [red]markup[/red]"
LONG = f"echo {'x' * 100} > made; echo the-end"
ALL = ("--expose", "Bash,Agent,AskUser")
CHILD, GRANDCHILD = "call00001", "call00001/call00001"


def delegating(seen):
    """Also obeys `agent TASK`, `helper TASK` and `ask QUESTION`, and a `bash COMMAND` that answers a question."""
    verb, _, rest = seen.new[-1].text.partition(" ")
    if verb == "bash":
        return Say(calls=[bash(rest)])
    calls = {
        "agent": Call("Agent", {"task": rest}),
        "helper": Call("Agent", {"task": rest, "agent": "helper"}),
        "ask": Call("AskUser", {"question": rest.replace("ODD", ODD)}),
    }
    return Say(calls=[calls[verb]]) if verb in calls else obedient(seen)


@pytest.fixture
def rig(rig):
    rig.provider.script = delegating
    (folder := rig.workspace / ".agents" / "agents").mkdir(parents=True)
    (folder / "helper.md").write_text("---\nname: helper\ndescription: Helps\n---\nYou help")
    return rig


async def results(rig, path=None):
    return [item.text for item in await rig.items("result", path and f"{rig.session}/{path}")]


async def states(rig):
    return [(await rig.client.status(f"{rig.session}/{path}")).state for path in (CHILD, GRANDCHILD)]


async def lasting_command(rig):
    """The process of the command `WAIT`, once it runs."""
    await until((rig.workspace / "started").exists)
    return rig.shell().pid


@pytest.mark.slow
async def test_chat_takes_as_an_answer_only_a_line_begun_after_the_question(rig, terminal):
    screen = terminal(100)
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("/help")
    screen.enter("say Hello")
    await screen.shows("\nHello")
    screen.press("say Begun")
    await screen.shows("> say Begun")
    await rig.client.send(rig.session, "ask Which ODD?")
    await screen.shows("first send or clear this line")
    screen.enter(" before")
    await screen.shows("\nBegun before")
    await screen.shows("answer>")
    screen.enter("/say say Meanwhile")
    await screen.shows("\nMeanwhile")
    assert await results(rig) == []
    screen.enter("y")
    assert await until(lambda: results(rig)) == ["y"]
    assert f"? call00001 asks\n    Which {SHOWN}?" in screen.screen()
    assert "owned" not in screen.title


@pytest.mark.slow
async def test_chat_answers_for_descendants_and_esc_reaches_them_all(rig, terminal):
    screen = terminal(160, COLUMNS=160)
    screen.dawam("chat", "--session", rig.session, "--ask", "Bash")
    await screen.shows("/help")
    screen.enter(f"agent helper bash {LONG}")
    await screen.shows(f"for Bash (the agent helper, session {rig.session}/{GRANDCHILD})\n    command: {LONG}")
    screen.enter("/deny 1/1/1 not today")
    assert "Reason: not today" in (await until(lambda: results(rig)))[0]
    assert not (rig.workspace / "made").exists()

    screen.enter("helper ask Which?")
    await screen.shows("Answer call00002/call00001")
    screen.enter("/answer 2/1 the  blue one")
    assert await until(lambda: results(rig, "call00002")) == ["the  blue one"]
    await screen.shows("✓ call00002")

    screen.enter(f"agent agent bash {WAIT}")
    await screen.shows("Run call00003/call00001/call00001?")
    screen.enter("y")
    pid = await lasting_command(rig)
    screen.press("Escape")
    await screen.shows("✗ call00003")
    assert (await rig.client.status(f"{rig.session}/call00003/call00001")).state == "closed"
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
async def test_run_at_a_terminal_puts_a_childs_question_and_held_call(rig, terminal):
    screen = terminal(160, COLUMNS=160)
    screen.dawam("run", "agent ask Which ODD?", "--session", rig.session, "--ask", "Bash", *ALL)
    assert f"    Which {SHOWN}?" in await screen.shows("Type your answer")
    screen.enter(f"bash {LONG}")
    assert f"command: {LONG}" in await screen.shows("Run call00001/call00002?")
    screen.enter("y")
    shown = await screen.shows("[exit 0]")
    assert re.search(r"(?s)    Which .*Type your answer.*    command: echo.*Run call.*tokens in.*the-end", shown)
    assert "owned" not in screen.title


@pytest.mark.slow
async def test_run_elsewhere_says_how_to_answer_and_prints_only_the_roots_items(rig):
    run = rig.spawn("run", "agent ask Which?", "--session", rig.session, "--json", *ALL)
    await until(lambda: f"Answer with: dawam complete {rig.session} {GRANDCHILD} TEXT" in run.err)
    await rig.client.complete(rig.session, GRANDCHILD, "Blue")
    assert (await run.ended()).code == 0
    assert [json.loads(line)["seq"] for line in run.out.splitlines()] == [item.seq for item in await rig.items()]


@pytest.mark.slow
async def test_chat_brings_its_tools_to_a_session_and_run_keeps_them(rig, terminal):
    def extra():
        return {"Agent", "AskUser"} & set(rig.provider.requests[-1].tools)

    await rig.dawam("run", "say One", "--session", rig.session)
    assert extra() == set()
    screen = terminal(100)
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("/help")
    screen.enter("say Two")
    await screen.shows("\nTwo")
    assert extra() == {"Agent", "AskUser"}
    screen.press("C-d")
    await until(lambda: not any("background-worker" in line and rig.session in line for line in command_lines()))
    await rig.dawam("run", "say Three", "--session", rig.session)
    assert extra() == {"Agent", "AskUser"}
    await rig.dawam("run", "say Four", "--session", rig.session, "--expose", "Bash")
    assert extra() == set()


def command_lines():
    return {tuple(one.info["cmdline"] or ()): one for one in psutil.process_iter(["cmdline"])}


@pytest.mark.slow
async def test_killed_run_is_resumed_with_its_descendants_and_a_closed_child_can_be_carried_on(rig):
    first = rig.spawn("run", f"agent agent bash echo x >> f; {WAIT}", "--session", rig.session, *ALL)
    await until(lambda: f"\n    ↳ {GRANDCHILD} Bash: echo x" in first.err and (rig.workspace / "started").exists())
    first.kill()
    (rig.workspace / "go").touch()
    resumed = await rig.dawam("run", "--session", rig.session)
    assert (resumed.code, "built-42" in resumed.out, (rig.workspace / "f").read_text()) == (0, True, "x\n")
    child = await rig.dawam("run", "agent say More", "--session", f"{rig.session}/{CHILD}", cwd=rig.folder)
    assert (child.code, "More" in child.out, "No worker polls" in child.err) == (0, True, False)
    assert await states(rig) == ["closed", "closed"]


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True], ids=["Ctrl-C", "stop with no worker"])
async def test_ending_a_run_reaches_every_descendant(rig, is_killed):
    run = rig.spawn("run", f"agent agent bash {WAIT}", "--session", rig.session, *ALL)
    pid = await lasting_command(rig)
    if is_killed:
        run.kill()
        assert (await rig.dawam("stop", rig.session)).code == 0
    else:
        run.signal(signal.SIGINT)
        assert (await run.ended()).code == 130
    assert (await states(rig), psutil.pid_exists(pid)) == (["closed", "closed"], False)


@pytest.mark.slow
async def test_chat_outlives_its_killed_worker_with_children_at_work(rig, terminal):
    screen = terminal(100)
    screen.dawam("chat", "--session", rig.session)
    await screen.shows("/help")
    screen.enter(f"agent helper bash echo x >> f; {WAIT}")
    await until((rig.workspace / "started").exists)
    (worker,) = (one for line, one in command_lines().items() if "background-worker" in line and rig.session in line)
    worker.kill()
    (rig.workspace / "go").touch()
    await screen.shows("✓ call00001")
    assert ("built-42" in (await results(rig))[0], (rig.workspace / "f").read_text()) == (True, "x\n")


@pytest.mark.slow
async def test_parents_worker_serves_a_resumed_child_but_no_namesake(rig):
    run = rig.spawn("run", f"agent agent bash {WAIT}", "--session", rig.session, *ALL)
    pid = await lasting_command(rig)
    queue, child = (await rig.client.status(rig.session)).task_queue, f"{rig.session}/{CHILD}"
    await rig.dawam("send", f"{rig.session}/call00099", "say Stranger", "--task-queue", queue)
    await rig.client.send(rig.session, "ask Stay?")
    await until(lambda: "call00002 asks" in run.err)
    await rig.temporal.get_workflow_handle(child).terminate()
    await until(lambda: not psutil.pid_exists(pid))
    await until(lambda: rig.items("closed", child))
    more = await rig.dawam("run", "say More", "--session", child, env={"DAWAM_CHAT_API_KEY": None})
    assert (more.code, more.out) == (0, "More\n")
    assert all(seen.headers.get("authorization") and "Stranger" not in seen.text for seen in rig.provider.requests)


def test_progress_is_nested_told_once_and_says_until_when():
    tree = Tree()
    tree.root.model_calls(agent("Plan"))
    tree[CHILD].model_calls(agent("Rest"))
    tree[GRANDCHILD].model_calls(call("Sleep", seconds=172_800))
    root, feed = tree.settle(), Feed("root", State())
    told = [line.text for item in root.log for line in feed.lines_for(item) if "↳" in line.text]
    assert told[:2] == [f"  ↳ {CHILD} Agent: Rest", f'    ↳ {GRANDCHILD} Sleep: {{"seconds": 172800}}']
    assert re.fullmatch(rf"      ↳ {GRANDCHILD}/call00001 sleeps until \d+-\d\d-\d\d \d\d:\d\d", "\n".join(told[2:]))
    rows = "\n".join(line.text for line in in_progress_lines(root.state))
    assert re.match(rf"  {CHILD} .* Agent: Plan · 2 turns.*\n    {GRANDCHILD} .*\n      \S+ sleeps until", rows)


def test_timeline_marks_agents_and_keeps_a_long_wait_from_filling_the_chart():
    tree = Tree()
    tree.root.model_calls(call("Sleep", seconds=172_800))
    tree.root.advance(seconds=172_800)
    tree.root.model_calls(agent("Plan"))
    rows = chart(tree.settle().log, 100, tree.root.state.at + 30)
    (sleep,), (plan,) = ([row for row in rows if name in row] for name in ("Sleep", "Plan"))
    assert 0 < sleep.count("~") < plan.count("▓")
    assert sleep.endswith("2d")
