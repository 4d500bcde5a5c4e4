"""`dawam.testing` and `dawam.items`, as a user's own tests use them."""

import re
import subprocess
import sys
from pathlib import Path

import platformdirs
import psutil
import pytest

import dawam
from dawam import items
from dawam.store.log.segments import item_adapter
from dawam.testing import ScriptedModel, serving

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_example_of_the_manual_passes_whatever_the_users_settings_and_leaves_nothing(tmp_path, monkeypatch):
    for name, value in {"HOME": tmp_path / "home", "DENY": "*", "STORE": tmp_path / "store", "MAX_TURNS": "x"}.items():
        monkeypatch.setenv(f"DAWAM_{name}", str(value))
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "missing")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    example = tmp_path / "test_example.py"
    example.write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)[1])
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", "/dev/null", example.name]
    tests = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in tests.stdout, tests.stdout
    assert list(tmp_path.iterdir()) == [example]
    assert not any(str(tmp_path) in " ".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"]))


@pytest.mark.slow
async def test_script_replaces_real_providers_and_one_that_runs_out_fails_the_test():
    model, answers = ScriptedModel(dawam.ProviderError("busy", "transient"), {"a": 1}), []
    with pytest.raises(AssertionError, match="no reply for request 3, which ends: Two"):
        async with serving(model, defaults=dawam.Settings(model="anthropic:any")) as client:
            answers += [await client.ask("s", text) for text in ("One", "Two")]
            match (await client.log("s"))[-1]:
                case items.Answered(state=state):
                    answers.append(state)
    assert (answers[0].text, answers[1].state, answers[2]) == ('{"a": 1}', "failed", "failed")


@pytest.mark.slow
async def test_skills_and_agents_of_the_workspace_count_and_those_of_the_users_home_do_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(platformdirs.user_cache_path()))
    monkeypatch.setenv("HOME", str(tmp_path / "private"))
    for place in ("private", "project"):
        for name in (f"agents/{place}.md", f"skills/{place}/SKILL.md"):
            (file := tmp_path / place / ".claude" / name).parent.mkdir(parents=True)
            file.write_text(f"---\ndescription: From {place}\n---\nHelp.")
    model = ScriptedModel("Hi")
    async with serving(model, workspace=tmp_path / "project", agents=[dawam.Agent("own", description="d")]) as client:
        await client.ask("s", "Hello")
    assert re.findall(r"From (private|project)", model.requests[0].system) == ["project", "project"]


def test_every_exported_name_loads_and_no_other_does():
    assert {"Worker", "tool"} <= set(dawam.__all__)
    assert all(getattr(dawam, name) for name in (*dawam.__all__, "items", "testing", "workflow"))
    assert not hasattr(dawam, "Setup")


def test_every_kind_of_item_has_its_class_exported():
    kinds = item_adapter().json_schema()["discriminator"]["mapping"]
    assert {getattr(items, name).model_fields["kind"].default for name in items.__all__} == set(kinds)
