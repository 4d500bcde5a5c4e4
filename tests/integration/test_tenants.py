"""A session without a shell reads nothing outside its own workspace."""

import pytest
from PIL import Image

from dawam import Settings
from support.hosts import run_calls
from support.provider import Call
from support.sandbox import needs_sandbox


def skill(folder, text):
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text(f"---\ndescription: {text}\n---\n{text}")


@pytest.fixture
def globex(rig):
    acme, globex = rig.workspace / "acme", rig.workspace / "acme-globex"
    skill(acme / ".agents/skills/own", "Acme's way")
    skill(globex / "theirs", "Globex's way")
    skill(rig.folder / "dotfiles/shared", "The operator's way")
    (rig.folder / "user/.agents").mkdir()
    (rig.folder / "user/.agents/skills").symlink_to(rig.folder / "dotfiles")
    (globex / "AGENTS.md").write_text("Globex's rules")
    for folder in (acme, globex):
        Image.new("RGB", (8, 8)).save(folder / "s.png")
    links = {"link.png": globex / "s.png", "door": globex, "inner.png": acme / "s.png"}
    links |= {"AGENTS.md": globex / "AGENTS.md", ".agents/skills/theirs": globex / "theirs"}
    for name, target in links.items():
        (acme / name).symlink_to(target)
    return globex


async def reach(rig, globex, **settings):
    """Whether each thing of the other tenant was read."""
    inside = [Call("ViewImage", {"path": path}) for path in ("s.png", "inner.png", "../acme/s.png")]
    inside += [Call("SkillUse", {"name": name}) for name in ("own", "shared")]
    paths = ("../acme-globex/s.png", str(globex / "s.png"), "link.png", "door/s.png")
    outside = [*(Call("ViewImage", {"path": path}) for path in paths), Call("SkillUse", {"name": "theirs"})]
    await run_calls(rig, *inside, *outside, settings=Settings(workspace="acme", **settings))
    results = {result.call_id: result for result in await rig.items("result")}
    ordered = [results[call.call_id] for call in await rig.items("call")]
    assert not any(result.is_error for result in ordered[: len(inside)])
    causes = ("outside the session's workspace", "outside the sandbox", "no skill")
    assert [one.text for one in ordered if one.is_error and not any(map(one.text.lower().count, causes))] == []
    prompt = rig.provider.requests[0].system
    return {*(not one.is_error for one in ordered[len(inside) :]), "Globex's rules" in prompt, "Globex's way" in prompt}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "session", "is_read"),
    [
        ({"expose": ["ViewImage", "SkillUse"]}, {}, False),
        ({"policy": {"Bash": "deny"}}, {}, False),
        ({}, {"tools": ["ViewImage", "SkillUse"]}, False),
        pytest.param({}, {}, False, marks=needs_sandbox),
        ({"sandbox": False}, {}, True),
    ],
)
async def test_other_tenants_files_are_within_reach_only_of_a_shell_with_no_sandbox(
    rig, globex, worker, session, is_read
):
    async with await rig.worker(**worker):
        assert await reach(rig, globex, **session) == {is_read}


@pytest.mark.slow
async def test_operations_worker_keeps_the_bounds_too(rig, globex):
    queue = f"{rig.queue}-operations"
    async with (
        await rig.worker(role="sessions", expose=["ViewImage", "SkillUse"]),
        await rig.worker(role="operations", task_queue=queue),
    ):
        assert await reach(rig, globex, operations_queue=queue) == {False}
