"""Personal instructions, those of subfolders, and skills that are called by name, as a person meets them."""

from itertools import pairwise
from pathlib import Path

import pytest

import dawam
from dawam.activities.workspace.skills import with_arguments
from dawam.local.skills import called_skill, user_skills
from dawam.local.target import Choices, find_target
from support.provider import Call, Say
from support.sandbox import needs_sandbox


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def skill(folder, name, header="description: Does it", body="Body"):
    return write(folder / ".agents/skills" / name / "SKILL.md", f"---\n{header}\n---\n{body}\n")


def target(rig, **choices):
    return find_target(rig.client._connection, Choices(workspace=rig.workspace, **choices))


def read(*paths):
    return Say(calls=[Call("Read", {"path": path}) for path in paths])


@pytest.mark.slow
async def test_run_calls_a_skill_under_all_instructions_and_only_appends_to_its_requests(rig):
    write(Path.home() / ".claude/CLAUDE.md", "Answer in Welsh")
    write(rig.workspace / "api/AGENTS.md", "Use tabs")
    write(rig.workspace / "api/a.py", "a = 1")
    write(rig.workspace / "api/b.py", "b = 1")
    skill(rig.workspace, "fix", "disable-model-invocation: true", "Mend issue $ARGUMENTS")
    rig.provider.script = [read("api/a.py", "api/b.py"), read("api/a.py"), Say("Done")]
    run = await rig.dawam("run", "--session", rig.session, "--file", write(rig.folder / "b.log", ""), "/fix 12")
    assert run.code == 0 and run.err.count("api/AGENTS.md") == 1 and "Use tabs" not in run.err

    first, second, last = rig.provider.requests
    assert "Answer in Welsh" in first.system and first.user_texts[0].startswith("/fix 12\n")
    assert "Mend issue 12" in first.text
    assert [one.text.count("Use tabs") for one in (first, second, last)] == [0, 1, 1]
    for one, following in pairwise(rig.provider.requests):
        assert one.system == following.system and one.messages == following.messages[: len(one.messages)]
    assert "Mend issue 12" in (await rig.dawam("log", rig.session)).out
    assert (await rig.client.status(rig.session)).title == "/fix 12 [File: b.log]"


@pytest.mark.slow
async def test_after_call_sees_the_instructions_and_what_it_removes_reaches_neither_model_nor_log(rig):
    class Masking(dawam.Hooks):
        async def after_call(self, call, result, session):
            return result.model_copy(update={"text": result.text.replace("4111", "****")})

    write(rig.workspace / "a/AGENTS.md", "Use tabs")
    write(rig.workspace / "a/x", "Card 4111")
    write(rig.workspace / "b/AGENTS.md", "Pay with 4111")
    write(rig.workspace / "b/x", "Plain")
    rig.provider.script = [read("a/x"), read("a/x", "b/x"), read("b/x"), Say("Done")]
    async with await rig.worker(hooks=Masking()):
        await rig.client.ask(rig.session, "Go")
    last = rig.provider.requests[-1]
    assert last.text.count("Use tabs") == 1 and "Use tabs" in last.user_texts[1]
    assert last.text.count("Pay with ****") == 1
    assert not any("Pay with 4111" in item.to_json().decode() for item in await rig.items())


@pytest.mark.slow
async def test_instructions_that_after_call_cuts_off_come_with_the_next_call(rig):
    class Cutting(dawam.Hooks):
        async def after_call(self, call, result, session):
            return result.model_copy(update={"text": result.text[:200]})

    write(rig.workspace / "a/AGENTS.md", "Use tabs")
    write(rig.workspace / "a/long", "x" * 300)
    write(rig.workspace / "a/short", "x")
    rig.provider.script = [read("a/long"), read("a/short"), Say("Done")]
    async with await rig.worker(hooks=Cutting()):
        await rig.client.ask(rig.session, "Go")
    assert [one.text.count("Use tabs") for one in rig.provider.requests] == [0, 0, 1]


async def test_credential_in_a_called_skill_is_redacted(rig, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "made-up-12345678")
    skill(rig.workspace, "deploy", body="Use made-up-12345678")
    assert called_skill(await target(rig), "/deploy")[0].text.endswith("Use [redacted]")


async def test_person_may_call_what_is_not_withheld_from_people(rig):
    skill(rig.workspace, "both")
    skill(rig.workspace, "background", "description: Facts\nuser-invocable: false")
    skill(Path.home(), "deploy", "disable-model-invocation: true")
    here = await target(rig)
    assert user_skills(here) == {"both": "Does it", "deploy": ""}
    assert called_skill(here, "/deploy\nnow")[0].text.endswith("Body")
    for typed in ("/background", "/unknown", "/both/file is slow", "Try /both", "/bother"):
        assert called_skill(here, typed) == []
    assert user_skills(await target(rig, task_queue="elsewhere")) == {}


@pytest.mark.parametrize(
    "limit",
    [pytest.param({}, marks=needs_sandbox), {"worker_settings": {"sandbox": False}, "rules": {"deny": ["Bash"]}}],
)
async def test_person_calls_no_skill_that_the_session_could_not_read(rig, limit):
    hidden = skill(Path.home() / "private", "diary")
    (rig.workspace / ".agents/skills").mkdir(parents=True)
    (rig.workspace / ".agents/skills/diary").symlink_to(hidden.parent)
    assert "diary" in user_skills(await target(rig, worker_settings={"sandbox": False}))
    assert called_skill(await target(rig, **limit), "/diary") == []


@pytest.mark.parametrize(
    ("body", "arguments", "filled"),
    [
        ("Fix $ARGUMENTS, all of $ARGUMENTS.", r"a\1 $ARGUMENTS", r"Fix a\1 $ARGUMENTS, all of a\1 $ARGUMENTS."),
        ("$ARGUMENTS[1] <$ARGUMENTS[0]> $ARGUMENTS[2].", '"a b" c', "c <a b> ."),
        ("$ARGUMENTS[0]", "don't stop", "don't"),
        ("awk '{print $1}' $ARGUMENTS_FILE", "a b", "awk '{print $1}' $ARGUMENTS_FILE"),
    ],
)
def test_arguments_fill_their_places(body, arguments, filled):
    assert with_arguments(body, arguments) == filled
