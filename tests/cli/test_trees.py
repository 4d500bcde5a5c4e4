"""Waiting calls and subagents, from the command line."""

import json
import time

import pytest

from dawam import Deferred, tool
from dawam.client import schedules
from dawam.frontends.cli.quiet import connect_quietly
from support.delegating import ONE, calls_that, tree_worker
from support.hosts import results
from support.rig import until

PATH = f"{ONE}/{ONE}"


async def refusal(inline, *arguments):
    ended = await inline(*arguments)
    assert ended.code == 2, ended.err
    return ended.err


@pytest.mark.slow
async def test_complete_gives_one_result_and_a_retry_under_its_id_is_no_repeat(rig, inline):
    complete = ("complete", rig.session, ONE)
    async with await tree_worker(rig):
        await rig.client.ask(rig.session, "call track", input_id="first", interim=True)
        shown = (await inline("status", rig.session)).out
        assert f"waiting         {ONE}" in shown and "for the carrier" in shown and "(in 1h59m)" in shown
        assert "there is no call" in await refusal(inline, "complete", rig.session, "call00009", "shipped")
        assert "another input has used" in await refusal(inline, *complete, "shipped", "--id", "first")
        assert (await inline(*complete, "lost", "--error", "--id", "hook")).err == f"{ONE} has its error.\n"
        await rig.client.stop(rig.session, when_idle=True)
    before = await rig.items()
    assert (await inline(*complete, "lost", "--error", "--input-id", "hook")).err == f"{ONE} has its error.\n"
    assert "another input has used" in await refusal(inline, *complete, "found", "--id", "hook")
    assert "has ended, so this result changes nothing" in await refusal(inline, *complete, "found")
    assert (await rig.items(), (await rig.client.status(rig.session)).state) == (before, "closed")
    assert [(result.is_error, "lost" in result.text) for result in await results(rig)] == [(True, True)]


@pytest.mark.slow
async def test_result_after_the_deadline_is_refused_though_no_worker_has_noticed_it(rig, inline):
    @tool
    def hurry() -> Deferred:
        return Deferred(timeout=1)

    async with await tree_worker(rig, hurry):
        await rig.client.send(rig.session, "call hurry")
        (call,) = await until(lambda: calls_that(rig, "result"))
    await until(lambda: time.time() > call.until)
    assert "changes nothing" in await refusal(inline, "complete", rig.session, ONE, "late")


@pytest.mark.slow
async def test_childs_question_shows_whole_as_text_and_takes_one_answer_with_no_worker(rig, inline):
    child, question = f"{rig.session}/{ONE}", "Which \x1b[2J one?\nneeds approval  call00007 " + "long " * 200 + "end"
    async with await tree_worker(rig):
        sent = await rig.client.send(rig.session, f"agent ask {question}")
        await until(lambda: calls_that(rig, "question"))
    shown = (await inline("status", rig.session)).out
    assert f"needs an answer {PATH}" in shown and f"{child} · 1 turn, last AskUser" in shown
    assert "Which \\u001b[2J one?\n" in shown and "long " * 200 + "end" in shown
    assert "\x1b" not in shown and "\nneeds approval" not in shown
    assert f"parent          {rig.session}\n" in (await inline("status", child)).out
    assert "needs an answer" in (await inline("ls")).out

    for _ in range(2):
        ended = await inline("complete", rig.session, PATH, "Blue", "--id", "answer")
        assert (ended.code, "No worker serves" in ended.err) == (0, True)
    assert "has ended, so this result changes nothing" in await refusal(inline, "complete", rig.session, PATH, "Red")
    assert "there is no call" in await refusal(inline, "complete", rig.session, f"{ONE}/call00009", "Red")
    assert "does not wait for a result" in await refusal(inline, "complete", rig.session, ONE, "Red")
    async with await tree_worker(rig):
        assert (await rig.client.wait(rig.session, sent)).text.endswith("Blue")
    assert "no agent that is still at work" in await refusal(inline, "complete", rig.session, PATH, "Red")


@pytest.mark.slow
async def test_descendants_held_call_is_answered_by_its_path(rig, inline):
    async with await tree_worker(rig):
        sent = await rig.client.send(rig.session, "agent call refund")
        await until(lambda: calls_that(rig, "approval"))
        assert (await inline("approve", rig.session, PATH)).err == f"{PATH} is approved.\n"
        assert (await rig.client.wait(rig.session, sent)).text.endswith("paid")
        sent = await rig.client.send(rig.session, "agent call refund")
        (call,) = await until(lambda: calls_that(rig, "approval"))
    assert "No worker serves" in (await inline("deny", rig.session, call.call_id, "--reason", "Too much")).err
    assert "it was already denied" in await refusal(inline, "approve", rig.session, call.call_id)
    async with await tree_worker(rig):
        assert "Too much" in (await rig.client.wait(rig.session, sent)).text


@pytest.mark.slow
@pytest.mark.parametrize("is_terminated", [False, True])
async def test_ls_and_rm_of_an_open_tree_that_nobody_serves(rig, inline, is_terminated):
    ids = root, child, grandchild = rig.session, f"{rig.session}/{ONE}", f"{rig.session}/{PATH}"
    async with await tree_worker(rig):
        await rig.client.send(root, "agent agent call refund")
        await until(lambda: calls_that(rig, "approval"))
    plain = await inline("ls")
    assert [row.split()[0] for row in plain.out.splitlines()] == ["SESSION", root] and "--tree" in plain.err
    rows = (await inline("ls", "--tree", "--limit", 1)).out.splitlines()[1:]
    assert [row.partition("needs approval")[0].rstrip() for row in rows] == [root, f"└─ {child}", f"   └─ {grandchild}"]
    rows = map(json.loads, (await inline("ls", "--tree", "--json")).out.splitlines())
    assert [(row["parent"], row["session"]) for row in rows] == list(zip([None, *ids], ids, strict=False))

    assert "child of the open session" in await refusal(inline, "rm", child, "--force")
    assert await calls_that(rig, "approval")
    assert (await inline("schedule", "add", grandchild, "again", "--every", "1h")).code == 0
    assert await schedules.exists(connection := await connect_quietly(), grandchild)
    if is_terminated:
        await rig.temporal.get_workflow_handle(root).terminate()
    assert "is open. Stop it first, or add --force" in await refusal(inline, "rm", root)
    assert (await inline("rm", child, root, "--force")).err == f"Removed {root} and its 2 descendants.\n"
    for session in ids:
        assert "no session" in await refusal(inline, "log", session)
    assert not await schedules.exists(connection, grandchild)
