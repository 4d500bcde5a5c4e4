"""`diff`, `undo`, `redo` and forks with files, as a person uses them."""

import shutil
import subprocess

import psutil
import pytest

from support.obedient import obedient
from support.provider import Call, Say
from support.rig import until
from support.sandbox import needs_sandbox


@pytest.fixture
def notes(rig):
    (path := rig.workspace / "notes").write_text("one\n")
    return path


async def run(rig, *arguments, **options):
    process = await rig.dawam("run", "--session", rig.session, *arguments, **options)
    assert process.code == 0, process.err
    return process


async def prompts(rig):
    return [item.text for item in await rig.client.log(rig.session) if item.kind == "input"]


@pytest.mark.slow
async def test_undo_takes_back_files_and_conversation_and_redo_brings_them_back(rig, inline, notes):
    first, second = "bash echo two > notes", "bash echo three > notes; printf 'new\\r\\n' > made"
    await run(rig, first, "--checkpoints")
    await run(rig, second, "--expose", "Bash", "--model", "chat:other")
    patch = (await inline("diff", rig.session)).out
    assert "-two\n+three\n" in patch
    subprocess.run(["git", "apply", "-R", "--check"], input=patch.encode(), cwd=rig.workspace, check=True)  # noqa: ASYNC221

    (rig.workspace / "mine").write_text("mine\n")
    notes.write_text("three, and mine\n")
    refused = await inline("undo", rig.session)
    assert (refused.code, await prompts(rig), notes.read_text()) == (2, [first, second], "three, and mine\n")
    assert "overwritten in: notes" in refused.err

    undone = await inline("undo", rig.session, "--force")
    assert [text in undone.err for text in ("Restored: notes", "Deleted: made", ": mine")] == [True] * 3
    assert (await prompts(rig), notes.read_text()) == ([first], "two\n")
    assert (await inline("undo", rig.session)).code == 0
    assert (await prompts(rig), notes.read_text()) == ([], "one\n")
    assert sorted(path.name for path in rig.workspace.iterdir()) == ["mine", "notes"]
    assert "no task is left" in (await inline("undo", rig.session)).err

    assert [(await inline("redo", rig.session)).code for _ in range(3)] == [0, 0, 2]
    assert (await prompts(rig), notes.read_text()) == ([first, second], "three, and mine\n")

    notes.write_text("three\n")
    assert (await inline("undo", rig.session)).code == 0
    await run(rig, "say Again")
    request = rig.provider.requests[-1]
    assert ("three" in str(request.body), request.body["model"]) == (False, "other")
    assert "ViewImage" not in [tool["function"]["name"] for tool in request.body["tools"]]
    assert [item.configuration for item in await rig.items("settings") if item.configuration][-1].default_prompt
    assert "only the files" in (await inline("redo", rig.session)).err
    assert (await prompts(rig), notes.read_text()) == ([first, "say Again"], "three\n")
    assert "nothing to redo" in (await inline("redo", rig.session)).err

    start = (await rig.items("input"))[0].seq - 1
    assert "middle of an input's work" in (await inline("fork", rig.session, "--at", start + 1, "--files")).err
    assert (await inline("fork", rig.session, "--at", start, "--files")).code == 0
    assert (await prompts(rig), notes.read_text()) == ([], "one\n")
    assert not (rig.workspace / "made").exists()
    assert (await inline("rm", rig.session)).code == 0
    assert list((rig.home / "snapshots").iterdir()) == []


@pytest.mark.slow
async def test_undo_names_the_ignored_files_that_it_cannot_put_back(rig, inline):
    (rig.workspace / "x-cache").mkdir()
    for name in (".gitignore", "x-changed", "x-deleted", "x-same"):
        (rig.workspace / name).write_text("x-*\n")
    await run(rig, "bash echo > x-changed; rm x-deleted; touch x-new x-cache/a", "--checkpoints")
    assert "are ignored: x-changed, x-deleted\n" in (await inline("undo", rig.session)).err


@pytest.mark.slow
async def test_undo_of_an_input_that_made_no_call_leaves_what_was_edited_meanwhile(rig, inline, notes):
    def script(seen):
        notes.write_text("mine\n")
        return obedient(seen)

    rig.provider.script = script
    await run(rig, "say Done", "--checkpoints")
    assert (await inline("undo", rig.session)).code == 0
    assert (notes.read_text(), await prompts(rig)) == ("mine\n", [])


@pytest.mark.slow
async def test_undo_of_a_killed_run_ends_its_command_before_the_files_go_back(rig, inline, notes):
    command = "trap 'echo last > notes; exit' TERM; echo two > notes; sleep 600 & wait"
    process = rig.spawn("run", "--session", rig.session, "--checkpoints", f"bash {command}")
    await until(lambda: notes.read_text() == "two\n")
    process.kill()
    assert "-one\n+two\n" in (await inline("diff", rig.session)).out
    undone = await inline("undo", rig.session)
    assert (undone.code, notes.read_text(), await prompts(rig)) == (0, "one\n", []), undone.err


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["too large", "git is not on PATH"])
async def test_without_checkpoints_there_is_one_notice_and_the_work_is_done(rig, inline, cause):
    with (rig.workspace / "big").open("wb") as file:
        file.truncate(10**9 if cause == "too large" else 0)
    (programs := rig.folder / "bin").mkdir()
    (programs / "bash").symlink_to(shutil.which("bash"))
    process = await run(rig, "say Done", "--checkpoints", env={} if cause == "too large" else {"PATH": str(programs)})
    (notice,) = [line for line in process.err.splitlines() if "checkpoint" in line]
    assert (cause in notice, process.out) == (True, "Done\n")
    refused = await inline("undo", rig.session)
    assert (refused.code, "no checkpoints" in refused.err, await prompts(rig)) == (2, True, ["say Done"])


@pytest.mark.slow
@needs_sandbox
async def test_undo_leaves_what_the_sandbox_makes_read_only(rig, inline, notes):
    (rules := rig.workspace / ".claude" / "settings.json").parent.mkdir()
    rules.write_text("{}")

    def script(seen):
        rules.write_text('{"permissions": {}}')
        return obedient(seen)

    rig.provider.script = script
    await run(rig, "bash echo two > notes", "--checkpoints")
    assert (await inline("undo", rig.session)).code == 0
    assert (notes.read_text(), rules.read_text()) == ("one\n", '{"permissions": {}}')


@pytest.mark.slow
async def test_chat_shows_takes_back_and_forks_with_files(rig, terminal, notes):
    server = "trap 'echo stopped > notes; exit' TERM; echo up; sleep 600 & wait"
    serve = Say(calls=[Call("Bash", {"command": server, "background": True, "until": "up"})])
    rig.provider.script = lambda seen: serve if seen.new[-1].text == "serve" else obedient(seen)
    chat = terminal(120)
    chat.dawam("chat", "--session", rig.session)
    await chat.shows("/help")
    for number, prompt in enumerate(["bash echo two > notes", "bash echo three > notes", "serve"], 1):
        chat.enter(prompt)
        await until(lambda number=number: chat.screen().count("Heard: ") == number)

    pid = rig.shell().pid
    chat.enter("/undo")
    await chat.shows("1  notes")
    chat.enter("y")
    await chat.shows("Took back: serve")
    assert (psutil.pid_exists(pid), notes.read_text()) == (False, "three\n")
    start = (await rig.items("input"))[0].seq - 1
    for typed, shown, text in [
        ("/diff", "-two\n+three", "three\n"),
        ("/undo now", "write /undo [--force]", "three\n"),
        ("/undo", "Type y for all", "three\n"),
        ("y", "Took back: bash echo three", "two\n"),
        ("/redo", "Brought back: bash echo three", "three\n"),
        ("/fork", f"/fork {start}  before: bash echo two", "three\n"),
        (f"/fork {start} --files", "Type y for all", "three\n"),
        ("y", "Took back: bash echo two", "one\n"),
        ("bash echo four > notes; echo did-$((2*2))", "Heard: did-4", "four\n"),
    ]:
        earlier = chat.screen().count(shown)
        chat.enter(typed)
        await until(lambda shown=shown, earlier=earlier: chat.screen().count(shown) > earlier)
        assert notes.read_text() == text


@pytest.mark.slow
async def test_fork_in_chat_to_before_a_prompt_keeps_the_rule_that_came_with_it(rig, terminal):
    await run(rig, "say Hello")
    chat = terminal(120)
    chat.dawam("chat", "--session", rig.session, "--deny", "Bash")
    await chat.shows("/help")
    chat.enter("Hello again")
    await chat.shows("Heard: Hello again")
    start = (await rig.items("input"))[0].seq - 1
    chat.enter(f"/fork {start}")
    await until(lambda: rig.items("fork"))
    chat.enter("bash touch made")
    await until(lambda: rig.items("result"))
    assert (await prompts(rig), (rig.workspace / "made").exists()) == (["bash touch made"], False)
