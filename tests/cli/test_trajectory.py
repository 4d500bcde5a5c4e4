"""`dawam log --atif`, and Harbor's own validator."""

import io
import json
import os
import subprocess
import sys

import PIL.Image
import pytest

from dawam import Image, Settings
from support.delegating import tree_worker
from support.rig import until
from support.trajectories import CASES, SECRET, images, nested_agents, translated

HARBOR_PATH = os.environ.get("HARBOR_PATH")


async def tree_with_an_image(rig):
    PIL.Image.new("RGB", (4, 4), "red").save(png := io.BytesIO(), "PNG")
    async with await tree_worker(rig):
        await rig.client.ask(rig.session, "agent agent 你好\x1b[2J", settings=Settings(context=SECRET))
        await rig.client.ask(rig.session, ["Look", Image(data=png.getvalue())])


@pytest.mark.slow
async def test_trajectory_holds_the_whole_tree_and_its_images_are_saved_on_request(rig, inline):
    await tree_with_an_image(rig)
    plain = await inline("log", rig.session, "--atif")
    assert "--images" in plain.err and SECRET not in plain.out and plain.out.isascii()
    grandchild = json.loads(plain.out)["subagent_trajectories"][0]["subagent_trajectories"][0]
    assert grandchild["steps"][1]["message"] == "你好\x1b[2J"

    whole = await inline("log", rig.session, "--atif", "--images", "shots")
    _, image = json.loads(whole.out)["steps"][-2]["message"]
    with PIL.Image.open(rig.workspace / image["source"]["path"]) as saved:
        assert (saved.size, whole.err) == ((4, 4), "")


@pytest.mark.slow
async def test_a_request_that_was_cut_off_costs_the_same_wherever_it_is_shown(rig, inline):
    rig.setenv(DAWAM_PRICES=json.dumps({"chat:scripted": {"input": 900, "output": 900}}))
    async with await rig.worker():
        await rig.client.send(rig.session, "stall Half")
        await until(lambda: rig.provider.requests)
        await rig.client.interrupt(rig.session)
        await rig.client.ask(rig.session, "say Whole")
    (aborted,), (response,) = await rig.items("aborted"), await rig.items("response")
    total = json.loads((await inline("log", rig.session, "--atif")).out)["final_metrics"]["total_cost_usd"]
    assert total == pytest.approx(aborted.cut_off.cost + response.cost) and total > response.cost
    assert f"${total:.4f}" in (await inline("status", rig.session)).out
    assert f"${aborted.cut_off.cost:.4f}" in (await inline("log", rig.session)).out


async def test_mistakes_are_named(rig, inline):
    await rig.client.send(rig.session, "No worker takes this")
    for arguments, code, cause in [
        ((rig.session, "--atif"), 1, "no conversation yet"),
        ((f"{rig.session}-other", "--atif"), 2, f"{rig.session}-other"),
        ((rig.session, "--atif", "--all"), 2, "--all"),
        ((rig.session, "--images", "shots"), 2, "needs --atif"),
    ]:
        ended = await inline("log", *arguments)
        assert (ended.code, ended.out, cause in ended.err) == (code, "", True), ended.err


@pytest.mark.slow
@pytest.mark.skipif(not HARBOR_PATH, reason="needs HARBOR_PATH, the folder that Harbor is installed in: see .ci/run")
async def test_harbors_validator_accepts_every_kind_of_trajectory(rig, inline):
    def complaints(text):
        (file := rig.workspace / "trajectory.json").write_text(text)
        command = [sys.executable, "-m", "harbor.utils.trajectory_validator", file]
        ended = subprocess.run(
            command, capture_output=True, text=True, env={"PYTHONPATH": HARBOR_PATH, "HARBOR_TELEMETRY": "0"}
        )
        return (ended.stderr or "failed") if ended.returncode else None

    await tree_with_an_image(rig)
    for flags in ([], ["--images", "shots"]):
        assert complaints((await inline("log", rig.session, "--atif", *flags)).out) is None
    assert "does not exist" in complaints(json.dumps(translated(images(), "x")))
    broken = translated(nested_agents())
    broken["subagent_trajectories"][0]["steps"][2]["observation"]["results"][0]["source_call_id"] = "stray"
    assert "stray" in complaints(json.dumps(broken)), "it checks subagents too"
    (rig.workspace / "shots/a.png").touch()
    for case in CASES:
        assert complaints(json.dumps(translated(case(), "shots"))) is None, case.__name__
