"""Each example, run as its docstring says."""

import hashlib
import importlib
import json
import logging
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from support.hosts import bytes_under, held, history_bytes, results
from support.mcp_users_server import users_server
from support.provider import Call, Say
from support.rig import until

EXAMPLES = Path(__file__).parents[2] / "examples"


def reminders(rig):
    with closing(sqlite3.connect(rig.workspace / "invoices.db")) as database:
        return database.execute("SELECT invoice, message FROM reminders").fetchall()


def clerk(seen):
    if not seen.turn:
        return Say(calls=[Call("find_overdue_invoice")])
    if "Globex" in seen.new[-1].text:
        number = json.loads(seen.new[-1].text[seen.new[-1].text.index("[{") :])[0]["number"]
        return Say(calls=[Call("send_reminder", {"number": number, "message": "Please pay"})])
    return Say("Reminded" if "is queued" in seen.text else "Waiting")


@pytest.mark.slow
async def test_one_reminder_in_three_turns_despite_a_redelivery_and_a_kill_during_approval(rig):
    rig.provider.script = clerk
    prompt = "Send a reminder to the customer whose invoice is overdue"
    command = ["run", "--tools", "invoices:TOOLS", prompt, "--session", rig.session, "--input-id", "evt-1"]
    first = rig.spawn(*command, "--workspace", rig.workspace, cwd=EXAMPLES)
    await until(lambda: "dawam approve" in first.err)
    first.kill()
    assert reminders(rig) == []
    second = rig.spawn(*command, cwd=EXAMPLES)
    await until(lambda: "dawam approve" in second.err)
    await rig.client.approve(rig.session, *await held(rig))
    await second.ended()
    assert (second.code, second.out) == (0, "Reminded\n")
    assert reminders(rig) == [(8, "Please pay")]
    assert rig.provider.requests[-1].user_texts.count(prompt) == 1
    assert len(await rig.items("response")) == 3


def test_invoice_assistant_is_under_60_lines():
    assert len((EXAMPLES / "invoices.py").read_text().splitlines()) < 60


@pytest.mark.slow
async def test_translator_with_two_operations(rig):
    (rig.workspace / "a.txt").write_text("one\ntwo\n")
    calls = [Call("DescribeFile", {"name": name}) for name in ("a.txt", "b.txt", "../a.txt")]
    rig.provider.script = lambda seen: Say("Described") if seen.turn else Say(calls=calls)
    program = await rig.start(sys.executable, EXAMPLES / "two_operations.py", "Describe a.txt").ended()
    assert (program.code, program.out) == (0, "Described\n")
    assert "FileNotFoundError" in program.err, "an executor's bug is not logged"
    (session,) = [name for name in await rig.client.sessions() if name.startswith("describe-")]
    described, missing, outside = await results(rig, session)
    checksum = hashlib.sha256(b"one\ntwo\n").hexdigest()
    assert described.text == f"2 lines, SHA-256 {checksum}"
    assert missing.text == "FileNotFoundError" and "no folder" in outside.text
    assert len((await rig.items("call", session))[0].operations) == 2


@pytest.mark.slow
async def test_bare_client_imports_nothing_of_ours_and_may_redeliver(rig):
    rig.provider.script = [Say("Paid")]
    command = [sys.executable, "-X", "importtime", EXAMPLES / "bare_client.py", rig.session, "evt-1", "Is 7 paid?"]
    async with await rig.worker(task_queue="dawam"):
        for _ in range(2):
            program = await rig.start(*command).ended()
            assert (program.code, program.out) == (0, "Paid\n")
            imported = {line.rpartition("|")[2].strip() for line in program.err.splitlines()}
            assert "temporalio" in imported and "dawam" not in imported
    assert len(rig.provider.requests) == 1


@pytest.mark.slow
async def test_desk_passes_its_own_test_and_is_short(rig):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", "/dev/null", "test_desk.py"]
    tests = await rig.start(*command, cwd=EXAMPLES).ended(90)
    assert (tests.code, "2 passed" in tests.out) == (0, True), tests.out
    assert len((EXAMPLES / "desk.py").read_text().splitlines()) < 100


@pytest.mark.slow
async def test_desks_backtests_catch_both_changes_and_print_what_the_readme_shows(rig):
    process = await rig.start(sys.executable, "backtest_desk.py", cwd=EXAMPLES).ended(90)
    assert process.out.endswith("Refunds paid in all: 2\n"), process.err
    shown = (EXAMPLES.parent / "README.md").read_text().partition("```text\n")[2].partition("```")[0]
    assert "would now be invalid" in shown and all(part in process.out for part in shown.split("…\n"))


@pytest.mark.slow
async def test_hosted_desk_passes_its_own_test(rig):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", "/dev/null", "test_hosted_desk.py"]
    tests = await rig.start(*command, cwd=EXAMPLES).ended(180)
    assert (tests.code, "1 passed" in tests.out) == (0, True), tests.out


@pytest.mark.slow
async def test_hosted_desk_leaves_no_key_or_token_in_history_the_store_or_a_log(rig, monkeypatch, caplog, capfd):
    """The provider and the MCP server both quote what they are sent."""
    caplog.set_level(logging.DEBUG)
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("hosted_desk")
    desk, ann = example.HostedDesk(webhook=""), example.Customer(name=rig.session, customer="ann", refund_limit=0)
    desk.budgets[ann.name], rig.session = 1, f"{ann.name}:t-1"
    rig.provider.key, rig.refusals_expected = "secret-of-the-tenant", True
    echoes = [Call("mcp__crm__echo", {}), Call("mcp__crm__echo", {"fail": True})]
    rig.provider.script = lambda seen: Say(calls=echoes) if seen.new[-1].text == "Go" else Say("Done")

    async def say(message_id, key, token):
        desk.keys[ann.name, "chat"], desk.tokens[ann.name, "ann"] = key, token
        return (await example.on_message(rig.client, ann, "t-1", message_id, "Go"))[0]

    with users_server(rig.folder) as crm:
        (servers := rig.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"crm": {"url": crm.url}}}))
        rig.setenv(DAWAM_MCP_CONFIG=servers)
        async with await rig.worker(prices={"chat:scripted": {"input": 1, "output": 1}}, **desk.worker_options()):
            assert (await say("m-1", rig.provider.key, "secret-of-ann")).text == "Done"
            crm.expire("secret-of-ann")
            assert (await say("m-2", rig.provider.key, "secret-of-ann")).text == "Done"
            refused = await say("m-3", "secret-of-nobody", "secret-of-ann")
            await rig.client.stop(rig.session)

    assert (refused.state, "Incorrect API key provided: [redacted]" in refused.text) == ("failed", True)
    assert ["[redacted]" in result.text for result in await results(rig)] == [True] * 4
    places = {"history": await history_bytes(rig), "store": bytes_under(rig.home / "store")}
    assert [name for name, content in places.items() if b"[redacted]" not in content] == []
    places |= {"home": bytes_under(rig.home), "log": (caplog.text + "".join(capfd.readouterr())).encode()}
    assert [name for name, content in places.items() if b"secret-of" in content] == []
