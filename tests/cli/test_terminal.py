"""`dawam chat` and `dawam run` as a person uses them, through tmux."""

import re

import pytest

from support.durable import expire
from support.obedient import WAIT
from support.provider import Say
from support.rig import until

ODD = "\x1b]2;owned\x07 [red]markup[/red] مرحبا 你好"
SHOWN = "\\u001b]2;owned\\u0007 [red]markup[/red] مرحبا 你好"


@pytest.mark.slow
async def test_ask_during_a_long_command_close_the_terminal_and_come_back(rig, terminal):
    first = terminal(80)
    first.dawam("chat", "--session", rig.session)
    await first.shows("/help")
    first.enter(f"bash {WAIT}")
    await until((rig.workspace / "started").exists)
    first.enter("What else?")
    await until(lambda: re.search(r"(?s)Heard: .*call00001 \d+s · Bash: touch.*Esc interrupts", first.screen()))
    first.close()

    (rig.workspace / "go").touch()
    await until(lambda: rig.items("closed"))
    second = terminal(160)
    second.dawam("chat", "--continue")
    screen = await second.shows("/help")
    assert re.search(r"> What else\?.*Heard: .*✓ call00001 after [\d.]+s: built-42", screen, re.DOTALL)
    second.press("C-d")
    assert f"dawam chat --session {rig.session}" in await second.shows("[exit 0]")


async def test_two_terminals_share_approvals_interrupts_and_commands(rig, terminal):
    one, two = terminal(80), terminal(160)
    one.dawam("chat", "--session", rig.session, "--ask", "Bash")
    two.dawam("chat", "--session", rig.session)
    await one.shows("/help")
    await two.shows("/help")

    one.enter(f"bash {WAIT}")
    await two.shows("Run call00001?")
    two.enter("y")
    await until((rig.workspace / "started").exists)
    await one.shows("call00001 approved")
    one.enter("/cancel 1")
    await two.shows("Heard: ")
    assert "Cancelled" in (await rig.items("result"))[0].text

    one.enter("bash touch made")
    await one.shows("Run call00002?")
    one.enter("/deny 2 not today")
    await one.shows("Heard: Not run: approval was denied. Reason: not today")
    assert not (rig.workspace / "made").exists()

    await rig.client.send(rig.session, "stall Streamed " + ODD)
    await until(lambda: two.screen().count(SHOWN) == 2)
    two.press("Escape")
    await one.shows("· Stopped")
    await until(rig.provider.requests[-1].closed.is_set)
    assert "owned" not in one.title + two.title

    at = (await rig.items("input"))[1].seq - 1
    for typed, shown in [
        ("/modle", "there is no command /modle"),
        ("/model chat:other", "The model is now chat:other"),
        ("/compact", "Compaction summarized"),
        ("/fork", f"/fork {at}  before: bash touch made"),
        (f"/fork {at}", "back to before: bash touch made"),
        ("/detach", "[exit 0]"),
    ]:
        one.enter(typed)
        await one.shows(shown)
    two.enter("say Still served")
    await until(lambda: two.screen().count("Still served") == 2)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "key"), [("run", "C-c"), ("chat", "Escape")])
async def test_a_reply_that_is_interrupted_stays_marked_as_cut_off(rig, terminal, command, key):
    rig.provider.script = [Say("Half a reply", stall=True)]
    first, second = terminal(), terminal()
    first.dawam(command, "Go", "--session", rig.session)
    await first.shows("Half a reply")
    first.press(key)
    await first.shows("cut off")
    second.dawam("chat", "--session", rig.session)
    for screen in (first, second):
        assert re.search(r"Half a reply *\n· The reply was cut off here", await screen.shows("cut off"))


@pytest.mark.slow
async def test_run_asks_in_place_and_shows_live_progress_without_colour(rig, terminal):
    screen = terminal(80, NO_COLOR=1)
    screen.dawam("run", f"bash {WAIT}", "--ask", "Bash")
    await screen.shows("Run call00001?")
    screen.enter("y")
    await until(lambda: re.search(r"call00001 \d+s · Bash: .*\n.*tokens in", screen.screen()))
    (rig.workspace / "go").touch()
    assert "Heard: " in await screen.shows("[exit 0]")
    styles = {code for codes in re.findall(r"\x1b\[([\d;]*)m", screen.screen(styled=True)) for code in codes.split(";")}
    assert {"1", "2"} <= styles <= {"", "0", "1", "2", "39", "49"}


@pytest.mark.slow
async def test_chat_without_a_key_says_so_before_anything_is_typed(rig, terminal):
    screen = terminal(160, ANTHROPIC_API_KEY="")
    screen.dawam("chat", "--model", "anthropic:scripted")
    assert "Set ANTHROPIC_API_KEY" in await screen.shows("[exit 2]")


@pytest.mark.slow
async def test_chat_says_that_its_workflow_was_deleted_and_goes_on(rig, terminal):
    chat = terminal(120)
    chat.dawam("chat", "--session", rig.session, f"bash {WAIT}")
    await until((rig.workspace / "started").exists)
    await chat.shows("Esc interrupts")
    await expire(rig)
    await chat.shows("The work has stopped")
    await until(lambda: "stopped · " in chat.screen() and not re.search(r"call00001 \d+s", chat.screen()))
    chat.enter("bash echo did-$((2*2))")
    await chat.shows("Heard: did-4")
    await chat.shows("idle · ")
