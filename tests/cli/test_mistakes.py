"""An ordinary mistake gets a message that names it, and an exit code: no traceback, no hang."""

import os
import shlex
import sys
from pathlib import Path

import pytest

from dawam import Settings
from dawam.config import Config
from dawam.session.errors import UsageError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "give a prompt"),
        ("run ' '", "the text to send is empty"),
        ("run hi --model gpt-5", "must be PROVIDER:NAME"),
        ("run hi --workspace missing", "missing is not a folder"),
        ("run hi --max-turns 0", "--max-turns: "),
        ("run hi --max-time soon", "--max-time: 'soon' is not a duration"),
        ("run hi --task-queue ''", "--task-queue is empty"),
        ("run hi --expose Bsh", "no tool 'Bsh'"),
        ("run hi --deny bash", "no tool 'bash'"),
        ("run hi --deny 'ViewImage(a*)'", "can look at arguments. Write 'ViewImage'"),
        ("run hi --task-queue q --ask 'Bash(git add; git push)'", "a rule of its own"),
        ("run hi --deny 'Bash View*'", "Give each tool its own"),
        ("run hi --deny Edti --deny Bash", "no tool 'Edti'"),
        ("run hi --task-queue q --expose 'View*'", "--expose cannot apply"),
        ("run hi --tools nowhere:tools", "No module named 'nowhere'"),
        ("run hi --output-schema missing.json", "cannot read the schema missing.json"),
        ("run hi --mcp-config missing.json", "there is no file missing.json"),
        ("run hi --task-queue q --sandbox", "--sandbox cannot apply"),
        ("run --continue", "no session has been run in"),
        ("run --session nobody", "no session 'nobody'"),
        ("log nobody", "no session 'nobody'"),
        ("stop nobody", "no session 'nobody'"),
        ("send nobody hi", "no session 'nobody'"),
        ("import missing.zip", "cannot read missing.zip"),
        ("chat", "needs a terminal"),
    ],
)
async def test_wrong_usage_is_named_and_starts_nothing(rig, inline, arguments, message):
    ended = await inline(*shlex.split(arguments))
    assert (ended.code, ended.out) == (2, "")
    assert message in ended.err
    assert await rig.client.sessions() == []


async def test_no_model_says_what_to_set(rig, inline):
    rig.setenv(DAWAM_MODEL=None, ANTHROPIC_API_KEY=None, OPENAI_API_KEY=None, OPENROUTER_API_KEY=None)
    ended = await inline("run", "hi")
    assert ended.code == 2
    assert all(word in ended.err for word in ("--model", "DAWAM_MODEL", "ANTHROPIC_API_KEY", "dawam demo"))


async def test_wrong_server_address(rig, inline, dead_address):
    rig.setenv(TEMPORAL_ADDRESS=dead_address)
    ended = await inline("ls")
    assert ended.code == 1
    assert f"{dead_address}: Connection refused\n" in ended.err
    assert "TEMPORAL_ADDRESS" in ended.err


async def test_deleted_current_folder(rig, inline):
    rig.workspace.rmdir()
    ended = await inline("run", "hi")
    assert (ended.code, "the current folder has been deleted" in ended.err) == (2, True)


async def test_rule_of_a_variable_that_cannot_hold_is_refused(rig, inline):
    rig.setenv(DAWAM_DENY="Bash()")
    ended = await inline("run", "hi")
    assert (ended.code, "Write 'Bash'" in ended.err, rig.provider.requests) == (2, True, [])


@pytest.mark.parametrize(("folder", "flags"), [("link", ()), (".", ("--workspace", "link"))])
async def test_folder_whose_name_is_not_text_is_named_in_one_line(rig, inline, monkeypatch, folder, flags):
    (odd := rig.workspace / os.fsdecode(b"caf\xe9")).mkdir()
    (rig.workspace / "link").symlink_to(odd)
    monkeypatch.chdir(folder)
    rig.setenv(PWD=Path.cwd(), OLDPWD=odd)  # As a shell would.
    ended = await inline("run", "hi", *flags)
    assert ended.code == 2
    assert ended.err == f"dawam: the workspace {rig.workspace}/caf\\xe9 has a name that is not UTF-8. Rename it\n"
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "hi", settings=Settings(workspace="link"))
    assert (answer.state, "is not UTF-8" in answer.text) == ("failed", True)


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "prompt"), [("é", "say Hi"), ("plain", "say Café")])
async def test_ascii_locale_is_named_and_its_remedy_works(rig, folder, prompt):
    (cwd := rig.workspace / folder).mkdir()
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    ended = await rig.dawam("run", prompt, cwd=cwd, env=locale)
    assert (ended.code, ended.err.count("\n"), "Set PYTHONUTF8=1" in ended.err) == (2, 1, True)
    assert (await rig.dawam("run", prompt, cwd=cwd, env=locale | {"PYTHONUTF8": 1})).out == f"{prompt[4:]}\n"


@pytest.mark.slow
async def test_missing_key_fails_a_detached_run_at_once_and_the_resume_keeps_its_model(rig, dead_address):
    await rig.dawam("run", "say Hello", "--session", rig.session)
    start = ("run", "say Hi", "--session", rig.session, "--model", "anthropic:scripted", "--detach")
    no_key = await rig.dawam(*start, env={"ANTHROPIC_API_KEY": None})
    assert (no_key.code, no_key.out) == (1, "")
    assert "Set ANTHROPIC_API_KEY" in no_key.err
    assert f"dawam run --session {rig.session}" in no_key.err

    resume = ("run", "--session", rig.session)
    unreachable = await rig.dawam(*resume, "--retry-for", "0", env={"ANTHROPIC_BASE_URL": f"http://{dead_address}"})
    assert unreachable.code == 1
    assert "ANTHROPIC_BASE_URL" in unreachable.err

    assert (await rig.dawam(*resume)).out == "Hi\n"
    assert [seen.protocol for seen in rig.provider.requests] == ["chat", "messages"]


@pytest.mark.slow
async def test_closed_pipe_ends_quietly(rig):
    code = "import os, sys; r, w = os.pipe(); os.close(r); os.dup2(w, 1); os.execv(sys.executable, sys.argv[1:])"
    ended = await rig.start(sys.executable, "-c", code, sys.executable, "-m", "dawam", "run", "hi", "--json").ended()
    assert ended.code == 141
    assert "Error" not in ended.err


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("DAWAM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DAWAM_HOME", str(tmp_path))
    return tmp_path / "config.toml"


def test_flag_beats_variable_beats_file(settings_file, monkeypatch):
    settings_file.write_bytes(b'\xef\xbb\xbfmodel = "chat:file"\r\nmax_turns = 7\r\nmcp_config = "mcp.json"\r\n')
    assert (Config.load().model, Config.load().mcp_config) == ("chat:file", settings_file.with_name("mcp.json"))
    monkeypatch.setenv("DAWAM_MODEL", "chat:variable")
    assert Config.load(model=None).model == "chat:variable"
    assert (Config.load(model="chat:flag").model, Config.load().max_turns) == ("chat:flag", 7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'modle = "chat:x"', "config.toml: there is no setting 'modle'. Did you mean 'model'?"),
        (b"max-turns = 3", "Did you mean 'max_turns'?"),
        (b'[dawam]\nmodel = "chat:x"', "there is no setting 'dawam'"),
        (b'retry_for = "soon"', "config.toml: retry_for: 'soon' is not a duration"),
        (b"model = chat", "line 1"),
        ('model = "chat:x"'.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_fault_in_the_settings_file_is_named(settings_file, content, message):
    settings_file.write_bytes(content)
    with pytest.raises(UsageError) as refused:
        Config.load()
    assert message in str(refused.value)


def test_wrong_value_is_traced_to_its_flag_or_variable(settings_file, monkeypatch):
    monkeypatch.setenv("DAWAM_MAX_TURNS", "many")
    with pytest.raises(UsageError, match=r"^DAWAM_MAX_TURNS: "):
        Config.load()
    with pytest.raises(UsageError, match=r"^--max-turns: "):
        Config.load(max_turns=0)
