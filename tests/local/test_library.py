"""Serving as a front end other than the command line would use it."""

import json
import sys

import pytest

from dawam.client import building
from dawam.local.attached import AttachedSession
from dawam.local.hosting import Hosting, local_file
from dawam.local.target import Choices, ServedElsewhereError, find_target
from support.provider import Call, Say

TOOLS = '''
from dawam import tool

@tool
def colour() -> str:
    """The colour."""
    return "teal"
'''


async def ask(connection, choices, text):
    target = await find_target(connection, choices)
    await target.prepare()
    attached, message = AttachedSession(target), building.external(text)
    await attached.send_first(message)
    async with attached.serving_here():
        async for _ in attached.follow_until_done(message.id):
            pass
    return await attached.answer(message.id)


@pytest.mark.slow
async def test_fork_of_a_fork_that_a_client_made_is_hosted_as_its_ancestor(rig, connection, monkeypatch, capsys):
    (rig.workspace / "palette.py").write_text(TOOLS)
    monkeypatch.chdir(rig.workspace)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rig.provider.script = lambda seen: Say(calls=[Call("colour")]) if seen.turn == 1 else Say(seen.text)
    await ask(connection, Choices(rig.session, worker_settings={"tools": ["palette:colour"]}), "Hello")
    assert (await rig.client.status(rig.session)).state == "closed"

    first, second = f"{rig.session}-1", f"{rig.session}-2"
    await rig.client.fork(rig.session, (await rig.items("answer"))[0].seq, new=first)
    await rig.client.fork(first, (await rig.client.status(first)).seq, new=second)
    monkeypatch.chdir(rig.folder)
    assert "teal" in (await ask(connection, Choices(second), "Which colour?")).text
    assert capsys.readouterr() == ("", "")

    # The nearest record counts, and the fork keeps the workspace that it was made in.
    Hosting(session=first, workspace="/", folder="/", settings={"sandbox": True}).save(connection.config)
    await rig.client.fork(first, (await rig.client.status(first)).seq, new=f"{rig.session}-3")
    target = await find_target(connection, Choices(f"{rig.session}-3"))
    assert (target.connection.config.sandbox, target.hosting.workspace) == (True, str(rig.workspace))


@pytest.mark.slow
async def test_hosting_record_of_the_first_release_opens(rig, connection):
    settings = {"tools": ["mine:colour"], "expose": "colour,Bash", "sandbox": True, "sandbox_network": False}
    stored = {"v": 1, "session": rig.session, "workspace": "/work", "folder": "/code", "settings": settings}
    local_file(connection.config, rig.session, "json").write_text(json.dumps(stored))
    target = await find_target(connection, Choices(rig.session))
    config = target.connection.config
    assert (config.tools, config.expose, config.sandbox) == (("mine:colour",), ("colour", "Bash"), True)
    assert (target.hosting.workspace, target.hosting.folder) == ("/work", "/code")


async def test_worker_settings_are_refused_for_a_session_that_is_left_to_a_queue(rig, connection):
    target = await find_target(connection, Choices(rig.session, rig.queue, worker_settings={"sandbox": True}))
    with pytest.raises(ServedElsewhereError) as refused:
        await target.prepare()
    assert refused.value.names == ["sandbox"]


def test_each_list_of_rules_replaces_its_own_and_a_denial_wins():
    earlier = {"Bash": "ask", "ViewImage": "deny"}
    assert Choices(rules={"ask": []}).rule_settings(earlier) == {"approvals": {"ViewImage": "deny"}}
    both = Choices(rules={"deny": ["Bash"], "ask": ["Bash"]})
    assert both.rule_settings(earlier) == {"approvals": {"Bash": "deny"}}
