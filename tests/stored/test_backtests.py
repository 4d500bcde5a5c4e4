"""What earlier releases stored can be shown, backtested and played."""

import shutil
from pathlib import Path

import pytest
from stored.replaying import archives, release_of, scene_of

import dawam
from dawam.testing import ScriptedModel, serving
from support.provider import Say

pytestmark = pytest.mark.slow
EXPORTS = sorted(Path(__file__).parent.glob("*/export.zip"))
SCENES = ("approvals", "background", "calls", "compactions", "deliveries", "fallbacks", "forks", "heartbeat", "limits",
          "overrides", "remedies", "rollovers", "stops", "subagents", "waits")  # fmt: skip
ARCHIVES = [archive for scene in SCENES for archive in archives(scene)]
TOOLS = ["*", "Agent", "AskUser", "Sleep"]


@pytest.mark.parametrize("export", EXPORTS, ids=lambda path: path.parent.name)
async def test_export_is_backtested_and_shown(rig, export):
    assert (await dawam.backtest(rig.client, [export])).passed
    report = await dawam.backtest(rig.client, [export], policy={"*": "deny"})
    assert report.counts == {"denied": report.calls}
    shown = await rig.dawam("request", export, "--turn", 1)
    assert "The turn has no digest" in shown.out and "1. user\n  First" in shown.out


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: f"{release_of(path)}-{scene_of(path)}")
async def test_scene_is_asked_again_and_played(rig, archive):
    shutil.unpack_archive(archive, rig.home)
    rig.provider.script = lambda seen: Say("Otherwise")
    async with rig.own_server():
        sessions = await rig.client.sessions()
        settings = dawam.Settings(model="chat:scripted", system_prompt="Changed")
        report = await dawam.backtest(rig.client, sessions, requests=True, settings=settings, expose=TOOLS)
        assert report.problems == [] and 0 < report.turns == report.compared == len(rig.provider.requests)
        assert any(seen.system.startswith("Changed\n\n") for seen in rig.provider.requests)
        recorded = {}
        for number, session in enumerate(sessions):
            await rig.client.export(session, path := rig.folder / f"{number}.zip")
            recorded[path] = await rig.client.log(session)

    for path, log in recorded.items():
        model = ScriptedModel.from_export(path)
        async with serving(model) as client:
            played = await model.play(client)
            assert calls_in(await client.log(played.session)) == calls_in(log)
        assert played.differences == []


@pytest.mark.parametrize("archive", archives("left-open"), ids=release_of)
async def test_sessions_that_were_left_open_are_read_from_their_histories(rig, archive):
    shutil.unpack_archive(archive, rig.home)
    (rig.home / "server").rename(rig.folder / "server")
    async with rig.own_server():
        report = await dawam.backtest(rig.client, await rig.client.sessions(), policy={"Bash": "deny"})
        assert (await rig.client.request("open-request")).messages[-1].text
    assert report.problems == [] and report.counts == {"denied": report.calls} and report.calls > 1


def calls_in(log):
    return [call.name for item in log if item.kind == "response" for call in item.calls or ()]
