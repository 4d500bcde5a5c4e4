"""A developer's work in `dawam chat`, from the first minute on."""

import os
import re
import subprocess
import sys

import pytest

from support.obedient import obedient
from support.provider import Call, Say, bash
from support.rig import until

SERVE = f"exec {sys.executable} -m http.server 0 --bind 127.0.0.1"
CHECK = "seq 20; grep -c 'a + b' calc.py; echo 1 passed"


def developer(seen):
    if seen.new[-1].text == "Fix the bug":
        return Say(calls=[Call("Bash", {"command": SERVE, "background": True, "until": "Serving"})])
    if "Serving HTTP" in seen.new[-1].text:
        edits = [
            Call("Edit", {"path": "calc.py", "old": old, "new": new}) for old, new in (("-", "*"), ("a * b", "a + b"))
        ]
        return Say(calls=[*edits, bash(CHECK)])
    return Say("Fixed") if "1 passed" in seen.new[-1].text else obedient(seen)


@pytest.mark.slow
@pytest.mark.usefixtures("python_on_path")
async def test_bug_is_fixed_beside_a_server_that_esc_leaves_running_and_the_fix_is_undone(rig, terminal):
    rig.provider.script, calc = developer, rig.workspace / "calc.py"
    calc.write_bytes(b"def add(a, b):\r\n    return a - b\r\n")
    screen = terminal(120)
    screen.dawam("chat", "Fix the bug", "--session", rig.session)
    shown = await screen.shows("Fixed")
    assert calc.read_bytes() == b"def add(a, b):\r\n    return a + b\r\n"
    assert re.search(r"(?s)-    return a \* b *\n +\+    return a \+ b.*16 more lines: /show 4.* 1 passed", shown)
    assert re.search(r"\x1b\[32m +\+    return a \+ b", screen.screen(styled=True))
    await until(lambda: re.search(r"call00001 \d+s in the background .*\n +Serving HTTP", screen.screen()))
    screen.press("C-o")
    await until(lambda: re.search(r"\n +1 *\n +2 *\n", screen.screen()))

    screen.enter("stall Let me think")
    await until(lambda: screen.screen().count("Let me think") == 2)
    screen.press("Escape")
    await screen.shows("· Stopped")
    screen.enter("Go on")
    await until(lambda: "Go on" in rig.provider.requests[-1].user_texts and "idle" in screen.screen())
    assert "interrupted" in " ".join(message.text for message in rig.provider.requests[-1].new)
    assert await rig.items("exit") == []

    for prompt in ("Go on", "stall Let me think", "Fix the bug"):
        screen.enter("/undo")
        await until(lambda prompt=prompt: re.search(f"Took back.*{prompt}", screen.screen()))
    await screen.shows("call00001 has ended")
    assert calc.read_bytes() == b"def add(a, b):\r\n    return a - b\r\n"


@pytest.mark.slow
async def test_typed_text_waits_for_its_turn_and_commands_of_the_chat_do_what_they_say(rig, terminal):
    (rig.workspace / "notes").mkdir()
    (rig.workspace / "notes/plan.md").touch()
    screen = terminal(120, A_TOKEN="sesame-open-up-1234")
    screen.dawam("chat", "stall Thinking", "--session", rig.session, "--deny", "Write", "--allow", "Read")
    await until(lambda: screen.screen().count("Thinking") == 2)
    screen.enter("Use tabs")
    await screen.shows("> (waiting) Use tabs")
    screen.type("say At once")
    screen.press("C-s")
    await until(lambda: screen.screen().count("At once") == 2 and "(waiting)" not in screen.screen())
    assert "Use tabs" in " ".join(rig.provider.requests[1].user_texts)

    screen.enter("!echo $((6*7)) $A_TOKEN; exit 3")
    await screen.shows("[exit code 3]")
    screen.type("See @no")
    for completed in ("See @notes/", "See @notes/plan.md"):
        screen.press("Tab")
        await screen.shows(completed)
    screen.press("Enter")
    await screen.shows("Heard: ")
    sent = rig.provider.requests[-1].new[-1].text
    assert sent.startswith("See @notes/plan.md") and "42 [redacted]\n[exit code 3]" in sent

    for typed, shown in [("/effort huge", "an effort is one of"), ("/effort low", "now low"), ("/show 9", "no result")]:
        screen.enter(typed)
        await screen.shows(shown)
    await until(lambda: effort_is_low(rig))
    screen.enter("/clear")
    await screen.shows("is empty again")
    screen.enter("say Fresh")
    await until(lambda: screen.screen().count("Fresh") == 2)
    assert rig.provider.requests[-1].user_texts == ["say Fresh"]
    screen.enter("/status")
    assert re.search(r"(?s)Effort +low.*Approvals .*Write.*deny.*Allowed +Read", await screen.shows("Used "))


async def effort_is_low(rig):
    return any(item.configuration and item.configuration.settings.effort for item in await rig.items("settings"))


@pytest.mark.slow
async def test_only_key_picks_its_providers_model_and_no_key_leaves_no_session(rig, inline, monkeypatch):
    for name in ("DAWAM_MODEL", *(one for one in os.environ if one.endswith("_API_KEY"))):
        monkeypatch.delenv(name, raising=False)
    model = "--model", "anthropic:any"
    for arguments in ((), ("--session", rig.session), model, (*model, "--session", rig.session)):
        refused = await inline("run", "say Hello", *arguments)
        assert (refused.code, "ANTHROPIC_API_KEY" in refused.err, "worker" in refused.err) == (2, True, False)
    assert not (await rig.client._connection.logs.view(rig.session)).exists

    monkeypatch.setenv("ANTHROPIC_API_KEY", rig.provider.key)
    answered = await rig.dawam("run", "say Hello", "--session", rig.session)
    assert (answered.out, "Using anthropic:claude" in answered.err) == ("Hello\n", True)
    monkeypatch.setenv("OPENAI_API_KEY", rig.provider.key)
    assert "several keys" in (await inline("run", "say Hello")).err


@pytest.mark.slow
async def test_prompt_has_the_repositorys_instructions_and_state_and_stays_the_same_as_the_state_changes(rig):
    subprocess.run(["git", "init", "-qb", "trunk"], cwd=rig.workspace, check=True)  # noqa: ASYNC221
    (rig.workspace / "CLAUDE.md").write_text("Use tabs")
    (rig.workspace / "sub").mkdir()
    await rig.dawam("run", "bash touch made", "--session", rig.session, "--workspace", "sub")
    await rig.dawam("run", "say Hello", "--session", rig.session, "--effort", "low")
    async with await rig.worker(workspace=rig.workspace / "sub"):
        await rig.client.ask(f"{rig.session}-shared", "say Hello")
    local, _, later, shared = rig.provider.requests
    assert later.system == local.system
    assert ("Use tabs" in local.system, "trunk" in local.system, "SkillUse" in local.tools) == (True, True, False)
    assert ("Use tabs" in shared.system, "trunk" in shared.system, "began on" in shared.system) == (False, False, True)
