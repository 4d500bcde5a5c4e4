"""What the terminal shows of a call that awaits approval."""

import asyncio
from types import SimpleNamespace

import pytest

from dawam.frontends.cli.render.cards import Cards, card_lines
from dawam.local import approval_card
from dawam.session.state import State
from dawam.session.subagents.protocol import CallStatus, Diff
from support.provider import Call, Say, bash
from support.rig import until
from support.sandbox import needs_sandbox

WRITE = Call("Write", {"path": "a.txt", "content": "kept\nnew \x1b]2;owned\x07\u202e\n"})
DIFF = (
    "    --- a.txt\n    +++ a.txt\n    @@ -1,2 +1,2 @@\n     kept\n    -gone\n    +new \\u001b]2;owned\\u0007\\u202e\n"
)
LEAVE = Call("Bash", {"command": "echo out", "unsandboxed": True})
WARNING = "outside the sandbox, with full access to the files"


def making(rig, *calls):
    """The model makes these calls, itself or through a subagent if the prompt is `delegate`."""

    def script(seen):
        if seen.turn:
            return Say("Done")
        return Say(calls=[Call("Agent", {"task": "Go"})] if seen.new[-1].text == "delegate" else list(calls))

    rig.provider.script = script
    (rig.workspace / "a.txt").write_text("kept\ngone\n")


@pytest.mark.parametrize(
    ("diff", "rows"),
    [
        (Diff(state="whole", text="--- a\n+++ a\n@@ -1 +0,0 @@\n-x"), ["--- a", "+++ a", "@@ -1 +0,0 @@", "-x"]),
        (Diff(state="whole", text="--- a\n+++ a"), ["content: \\u200b", "--- a", "+++ a"]),
        (Diff(state="partial", text="[No diff: it is binary]"), ["content: \\u200b", "[No diff: it is binary]"]),
    ],
)
def test_the_arguments_are_shown_unless_the_diff_says_all(diff, rows):
    call = CallStatus(call_id="call00001", tool="Write", preview="a", started=0, diff=diff)
    assert [line.text for line in card_lines(call, {"content": "\u200b"}, "s")] == rows


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("a\u202eb\u3164\xa0\ufe0f\U000e0041 é你", "a\\u202eb\\u3164\\u00a0\\ufe0f\\udb40\\udc41 é你"),
        ("echo \\\r\nrm x", "echo \\\\r\n  rm x"),
        ("ann\nbcc: nobody", "ann\n  bcc: nobody"),
        ("rm x" + "\n " * 201 + "ls", "rm x\n  [200 blank lines]\n   ls"),
        ("ls" + " " * 500 + "; rm x", "ls [500 blanks] ; rm x"),
    ],
)
def test_no_argument_can_hide_a_part_of_itself_or_pass_for_another(value, shown):
    call = CallStatus(call_id="call00001", tool="mail", preview="a", started=0)
    assert [line.text for line in card_lines(call, {"to": value}, "s")] == [f"to: {shown}"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "chat"])
async def test_keys_that_are_doubled_approve_only_the_card_that_was_read(rig, terminal, command):
    making(rig, bash("touch first"), bash("touch second\n" + "true\n" * 60))
    screen = terminal(120)
    screen.dawam(command, "Go", "--ask", "Bash")
    shown = await screen.shows("Run call00001?")
    assert shown.rpartition("command: ")[2].startswith("touch first")
    screen.type("y\ry\r/approve\ry\r")
    assert "The start of call00002 is above the screen" in await screen.shows("Run call00002?")
    screen.enter("n")
    await until(lambda: len(rig.provider.requests) > 1 and "denied" in rig.provider.requests[-1].text)
    await until((rig.workspace / "first").exists)
    assert not (rig.workspace / "second").exists()


@pytest.mark.slow
async def test_whoever_answers_a_card_too_late_is_told_what_was_decided_and_by_whom(rig, terminal):
    making(rig, bash("true"))
    screen = terminal(120)
    screen.dawam("chat", "Go", "--ask", "Bash", "--session", rig.session)
    await screen.shows("Run call00001?")
    screen.type("not this")
    await screen.shows("> not this")
    await rig.client.approve(rig.session, "call00001", by="ann")
    await screen.shows("Done")
    screen.press("Enter")
    await screen.shows("it was already approved by ann")


@pytest.mark.slow
async def test_the_prompt_waits_for_a_diff_but_not_for_ever(rig, monkeypatch):
    making(rig, WRITE)
    async with await rig.worker(policy={"Write": "ask"}):
        await rig.client.send(rig.session, "Go")
        (diff,) = await until(lambda: rig.items("diff"))
    items = await rig.items()
    monkeypatch.setattr(approval_card, "DIFF_SECONDS", 0.01)
    attached, timed_out = (
        SimpleNamespace(
            session=rig.session, target=SimpleNamespace(kept_rules=None), state=State.of(items[: diff.seq - 1])
        ),
        asyncio.Event(),
    )
    cards = Cards(attached, timed_out.set)
    await cards.refresh()
    assert cards.open == []
    await timed_out.wait()
    assert [line.text for line in cards.open[0].lines][1::2] == [
        "    path: a.txt",
        "    [No diff: no worker has given one yet]",
    ]
    attached.state = State.of(items)
    await cards.refresh()
    assert DIFF in "".join(f"{line.text}\n" for line in cards.open[0].lines)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize(("prompt", "path"), [("Go", "call00001"), ("delegate", "call00001/call00001")])
async def test_a_write_shows_what_it_removes_before_the_prompt(rig, terminal, command, prompt, path):
    making(rig, WRITE)
    screen = terminal(120)
    screen.dawam(command, prompt, "--ask", "Write", "--expose", "Write,Agent")
    await screen.shows("-gone")
    shown = await screen.shows(f"Run {path}?")
    assert DIFF in "".join(f"{row.rstrip()}\n" for row in shown.split("\n"))
    assert (shown.count("awaits approval for" if "/" in path else "? call00001"), "owned" in screen.title) == (1, False)
    screen.enter("n")
    await screen.shows("Done")


@needs_sandbox
@pytest.mark.slow
async def test_a_command_that_leaves_the_sandbox_says_so_and_always_offers_only_itself(rig, terminal):
    making(rig, LEAVE)
    screen = terminal(160)
    screen.dawam("chat", "Go")
    await screen.shows("Run call00001 outside the sandbox? Type y, a (always)")
    shown = await screen.shows("Always would allow Unsandboxed(echo out)")
    assert "Bash: (unsandboxed) echo out" in shown and WARNING in shown
    screen.enter("/show 1")
    await until(lambda: screen.screen().count(WARNING) == 2)
    screen.enter("y")
    await screen.shows("Done")


@pytest.mark.slow
@needs_sandbox
async def test_status_and_the_log_show_the_diff_and_the_whole_command(rig, inline):
    command = f"echo {'long ' * 100}end"
    making(rig, WRITE, Call("Bash", {"command": command, "unsandboxed": True}))
    async with await rig.worker(policy={"Write": "ask"}):
        await rig.client.send(rig.session, "Go")
        await until(lambda: rig.items("diff"))
    status = (await inline("status", rig.session)).out
    for part in ("│ -gone\n", "\\u202e", f"│ command: {command}\n", approval_card.UNSANDBOXED):
        assert part in status
    log = (await inline("log", rig.session)).out
    assert "-gone" in log and "held for approval to run outside the sandbox" in log
    assert "Bash: (unsandboxed)" in (await inline("log", rig.session, "--timeline")).out
