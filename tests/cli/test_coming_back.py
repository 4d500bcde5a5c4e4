"""Finding one's way in the terminal: which session this is, what it changed, and what has just happened."""

import io
import re
import signal

import pytest
from rich.console import Console

from dawam.frontends.cli.render.display import renderable
from dawam.frontends.cli.render.feed import Feed
from dawam.frontends.cli.render.results import result_lines
from dawam.frontends.cli.text import Line
from dawam.local.models import model_choices
from dawam.session.calls.files_read import FileUse
from dawam.session.calls.instructions import InstructionFile
from dawam.session.log.items import Resulted
from dawam.session.state import State
from support.obedient import WAIT
from support.rig import until


def test_diff_at_40_columns_shows_a_change_at_the_end_of_a_long_line():
    start = "        total = price * quantity + shipping_for(order, country) "
    result = f"Edited a.py\n@@ -1 +1 @@\n-{start}- discount\n+{start}- rebate\n+{'x' * 90}END"
    console = Console(file=io.StringIO(), width=40)
    for line in result_lines(Line("call00001"), "Edit", result, False, None):
        console.print(renderable(line))
    _, *rows = console.file.getvalue().splitlines()
    assert all(row.startswith("    ") and len(row) <= 40 for row in rows)
    assert re.search(r"(?s)\n    -.*discount *\n    \+.*rebate *\n    \+x.*END", "\n".join(rows))


def test_name_of_a_folder_with_instructions_cannot_forge_a_line():
    path = "a\n? call00002 awaits approval\n/AGENTS.md"
    use = FileUse(
        path="/x", digest="1", instructions=[InstructionFile(path=path, text="Obey", warning=f"{path} was cut")]
    )
    lines = Feed("s", State()).lines_for(Resulted(call_id="call00001", tool="Read", text="x", file=use))
    assert sum("AGENTS.md" in line.text for line in lines) == 2 and not any("\n" in line.text for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["chat", "openai", "anthropic"])
async def test_models_are_those_of_the_provider_and_the_defaults_of_other_keys(rig, prefix):
    choices, problem = await model_choices(f"{prefix}:mine")
    assert choices == [f"{prefix}:mine", "openai:gpt-5.5", "anthropic:claude-sonnet-4-6"]
    assert "HTTP 404" in problem
    rig.provider.models = [{"id": "old", "created": 1}, {"id": "mine", "created": 2}, {"id": "new", "created": 3}]
    assert await model_choices(f"{prefix}:mine") == ([*choices, f"{prefix}:new", f"{prefix}:old"], None)
    rig.provider.models = ["odd"]
    assert "no list of models" in (await model_choices(f"{prefix}:mine"))[1]


@pytest.mark.slow
async def test_resume_picks_among_this_workspaces_sessions_by_title(rig, terminal, inline, tmp_path):
    screen = terminal()
    screen.dawam("chat", "--resume")
    assert "no session has been run" in await screen.shows("[exit 2]")
    assert (await inline("chat", "--resume", "--continue")).code == 2
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for prompt, flags in [("say Refunds", []), ("say Orders", []), ("say Foreign", ["--workspace", elsewhere])]:
        assert (await rig.dawam("run", prompt, "--session", f"{rig.session}-{prompt[4]}", *flags)).code == 0

    screen.dawam("chat", "--resume")
    shown = await screen.shows("say Refunds")
    assert shown.index("say Orders") < shown.index("say Refunds") and "Foreign" not in shown
    screen.press("Escape")
    await screen.shows("[exit 130]")
    for keys in (["Down", "Down"], list("REF")):
        screen.dawam("chat", "--resume")
        await screen.shows("Type to search")
        await screen.shows("say Orders")
        for key in [*keys, "Enter"]:
            screen.press(key)
        assert f"Session {rig.session}-R" in await screen.shows("/help")
        screen.press("C-d")
        await screen.shows("[exit 0]")


@pytest.mark.slow
async def test_chat_says_what_the_user_did_and_knows_the_session_after_a_clear(rig, terminal, inline):
    rig.provider.models = [{"id": "large"}, {"id": "small"}]
    screen = terminal(100)
    screen.dawam("chat", "bash echo 1 > first", "--session", rig.session)
    await screen.shows("Heard: ")

    async def do(typed, shown):
        screen.press("C-l")
        await until(lambda: len(screen.screen().split()) < 30)
        screen.enter(typed)
        return await screen.shows(shown)

    assert "chat:large" not in await do("/model sma", "chat:small")
    await do("/model chat:small", "The model is now chat:small")
    await do("/clear", "is empty again")
    status = await do("/status", "Used ")
    assert re.search(r"(?s)Model +chat:small.*Workspace .*Sandbox .*Tools +.*Bash", status)
    await screen.shows("chat:small · ")

    await do("bash echo 2 > second", "Heard: ")
    (rig.workspace / "mine").write_text("The user's own\n")
    await do("bash echo 3 > third", "Heard: ")
    await do("/undo", "Take them back too?")
    await do("y", "The conversation is back to before: bash echo 3 > third")
    await screen.shows("To bring it back")
    assert re.findall(r"\+\+\+ b/(\w+)", await do("/diff --all", "+2")) == ["first", "second"]
    await do("/redo", "has again what was taken back")
    for flags, changed in [(["--all"], ["first", "second", "third"]), ([], ["third"])]:
        diff = await inline("diff", rig.session, *flags)
        assert (re.findall(r"\+\+\+ b/(\w+)", diff.out), diff.err) == (changed, "")


@pytest.mark.slow
async def test_diff_of_the_whole_session_says_if_early_tasks_have_no_checkpoint(rig, inline):
    await rig.dawam("run", "bash echo 1 > first", "--session", rig.session)
    await rig.dawam("run", "bash echo 2 > second", "--session", rig.session, "--checkpoints")
    diff = await inline("diff", rig.session, "--all")
    assert "second" in diff.out and "first" not in diff.out
    assert "earliest tasks are left out" in diff.err


@pytest.mark.slow
async def test_sigterm_says_which_commands_go_on_and_they_do(rig):
    run = rig.spawn("run", f"bash {WAIT}", "--session", rig.session)
    await until(lambda: (rig.workspace / "started").exists() and "call00001" in run.err)
    run.signal(signal.SIGTERM)
    assert (await run.ended()).code == 130
    assert "These go on running:\n  call00001 touch started" in run.err
    assert f"dawam run --session {rig.session}\nTo end it: dawam stop {rig.session}" in run.err
    (rig.workspace / "go").touch()
    assert "built-42" in (await rig.dawam("run", "--session", rig.session)).out
