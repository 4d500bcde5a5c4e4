"""Installing Dawam, and finding one's way in it."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from dawam import embedded
from dawam.config import Config

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
async def test_help_version_and_completion_need_no_temporal(rig):
    helped = await rig.start(sys.executable, "-X", "importtime", "-m", "dawam", "run", "--help").ended()
    assert (helped.code, "--session" in helped.out) == (0, True)
    assert ("typer" in helped.err, "temporalio" in helped.err) == (True, False)
    assert (await rig.dawam("--version")).out == f"dawam {version('dawam')}\n"
    typed = {"_DAWAM_COMPLETE": "complete_bash", "COMP_WORDS": "dawam run --det", "COMP_CWORD": 2}
    assert (await rig.dawam(env=typed)).out.split() == ["--detach"]


async def test_doctor_names_each_broken_part_and_its_cure(rig, inline, dead_address):
    healthy = await inline("doctor")
    assert healthy.code == 0
    assert re.findall(r"^ok +(\w+)", healthy.out, re.MULTILINE) == [
        *("settings", "server", "worker", "store", "live", "model", "sandbox", "variables")
    ]
    assert re.search(r"FAIL +worker .*dawam worker", (await inline("doctor", "--task-queue", rig.queue)).out)

    (rig.folder / "file").touch()
    rig.setenv(TEMPORAL_ADDRESS=dead_address, DAWAM_STORE=rig.folder / "file", DAWAM_MODEL="openai:scripted")
    rig.setenv(OPENAI_API_KEY=None)
    broken = await inline("doctor")
    assert broken.code == 1
    assert re.findall(r"^FAIL +(\w+)", broken.out, re.MULTILINE) == ["server", "store", "model"]
    assert all(cure in broken.out for cure in ("TEMPORAL_ADDRESS", "DAWAM_STORE", "OPENAI_API_KEY"))


@pytest.mark.slow
async def test_up_and_down(rig, inline):
    rig.setenv(TEMPORAL_ADDRESS=None)
    up = await inline("up")
    server = embedded.running(rig.home / "server")
    assert up.out == f"TEMPORAL_ADDRESS={server.address}\nTemporal UI: {server.ui}\n"
    run = await rig.dawam("run", "say Hi", "--session", rig.session)
    assert f"{server.ui}/namespaces/default/workflows/{rig.session}" in run.err
    assert "is stopped" in (await inline("down")).err
    assert embedded.running(rig.home / "server") is None
    assert "was not running" in (await inline("down")).err


@pytest.mark.slow
async def test_wheel_runs_the_demo_beside_a_users_own_workflows_py(rig):
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=False)  # noqa: ASYNC221
    if not listed.stdout:
        pytest.skip("needs a git checkout")
    source, site = rig.folder / "source", rig.folder / "site"
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)

    async def python(*arguments, **options):
        process = await rig.start(sys.executable, *arguments, **options).ended()
        assert process.code == 0, process.out + process.err
        return process.out

    await python("-m", "build", "--wheel", "--no-isolation", cwd=source)
    [wheel] = (source / "dist").iterdir()
    await python("-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", site, wheel)
    package = site / "dawam"
    assert sorted(path.name for path in site.iterdir()) == ["bin", "dawam", f"dawam-{version('dawam')}.dist-info"]

    def page(root):
        return {path.relative_to(root) for path in (root / "frontends/web/page").rglob("*")}

    assert page(package) == page(source) != set()

    for name in ("workflows", "activities", "worker"):
        (rig.workspace / f"{name}.py").write_text("raise SystemExit('the module of the user was imported')")
    env = {"PYTHONPATH": site, "DAWAM_MODEL": None}
    assert await python("-c", "import dawam.workflows as w; print(*w.__path__)", env=env) == f"{package}/workflows\n"
    shown = await python(site / "bin" / "dawam", "demo", env=env)
    assert "SCRIPTED" in shown
    assert "Inputs in the log: 1, from 2 deliveries. Lines in builds.txt: 1, across 2 workers." in shown


def test_manual_lists_every_setting():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|.*\| `DAWAM_", manual, re.MULTILINE) == list(Config.model_fields)
