"""Held calls over HTTP: their diffs, and the grant that lets a command leave the sandbox."""

import json
from uuid import uuid4

import pytest

from dawam.frontends.web.serving import TOKEN_ACCESS
from dawam.local import approval_card
from support.rig import until
from support.sandbox import needs_sandbox
from support.web import at, folder_of

CLERK = {"approve", "deny", "allow", "settings"}
ONE = "call00001"


def call(tool, **arguments):
    return f"call {tool} {json.dumps(arguments)}"


def leaving(rig):
    """A command that can make its file only outside the sandbox."""
    return call("Bash", command=f"touch {rig.home.parent / 'user' / 'made'}", unsandboxed=True)


def has_left(rig):
    return (rig.home.parent / "user" / "made").exists()


async def held(rig, http):
    async def calls():
        return (await http.get(at(rig.session))).json()["pending_approvals"]

    return (await until(calls))[0]


async def ag_ui(rig, http, text=None, resume=None):
    """The run's last event, or else the status with which it was refused."""
    messages = [{"id": uuid4().hex, "role": "user", "content": text}] if text else []
    run = {"threadId": rig.session, "runId": uuid4().hex, "messages": messages, "resume": resume}
    response = await http.post("/ag-ui", json=run)
    return json.loads(response.text.rpartition("data: ")[2]) if response.is_success else response.status_code


@pytest.fixture
def granted(caller):
    return lambda grants: caller(sessions=True, write=True, grants=grants)


@pytest.mark.slow
@needs_sandbox
@pytest.mark.parametrize("path", [ONE, pytest.param(f"{ONE}/{ONE}", marks=pytest.mark.slow)])
async def test_only_a_caller_with_the_grant_lets_a_command_leave(rig, granted, path):
    clerk, holder = granted(CLERK), granted(TOKEN_ACCESS.grants)
    async with await rig.worker(expose=["Bash", "Agent"]):
        sent = await clerk.say(rig.session, leaving(rig) if path == ONE else call("Agent", task=leaving(rig)))
        assert (await held(rig, clerk))["unsandboxed"] is True
        for fields in ({}, {"always": True}, {"arguments": {"timeout": 5}}, {"arguments": {"unsandboxed": True}}):
            refused = await clerk.control(rig.session, "approve", call_id=path, **fields)
            assert (refused.status_code, "unsandboxed" in refused.text) == (403, True), fields
        assert (await clerk.control(rig.session, "settings", settings={"allow": ["Unsandboxed"]})).status_code == 403
        both = await clerk.control(rig.session, "approve", call_id=path, always=True, arguments={"unsandboxed": False})
        assert (await clerk.settled(rig.session, both))["state"] == "rejected"
        await clerk.settled(rig.session, await clerk.control(rig.session, "settings", settings={"allow": ["Bash"]}))
        assert ((await held(rig, clerk))["call_id"], has_left(rig)) == (path, False)

        await holder.control(rig.session, "approve", call_id=path)
        assert ((await clerk.settled(rig.session, sent))["state"], has_left(rig)) == ("answered", True)


@needs_sandbox
@pytest.mark.slow
async def test_changed_arguments_can_keep_a_command_in_the_sandbox_but_not_take_it_out(rig, granted):
    clerk = granted(CLERK)
    async with await rig.worker(policy={"Bash": "ask"}):
        sent = await clerk.say(rig.session, leaving(rig))
        await held(rig, clerk)
        await clerk.control(rig.session, "approve", call_id=ONE, arguments={"unsandboxed": False})
        assert (await clerk.settled(rig.session, sent))["state"] == "answered"

        await clerk.say(rig.session, leaving(rig).replace("true", "false"))
        assert (await held(rig, clerk))["unsandboxed"] is None
        refused = await clerk.control(rig.session, "approve", call_id="call00002", arguments={"unsandboxed": True})
    assert (refused.status_code, has_left(rig)) == (403, False)


@needs_sandbox
@pytest.mark.slow
async def test_replaced_arguments_are_judged_without_the_calls_own(rig, granted):
    clerk = granted(CLERK)
    async with await rig.worker():
        sent = await clerk.say(rig.session, leaving(rig))
        whole = (await held(rig, clerk))["arguments"]
        for fields in ({}, {"arguments": whole}):
            assert (await clerk.control(rig.session, "approve", call_id=ONE, replace=True, **fields)).status_code == 403
        empty = await clerk.control(rig.session, "approve", call_id=ONE, replace=True, arguments={})
        assert "still held" in (await clerk.settled(rig.session, empty))["text"]
        await clerk.control(rig.session, "approve", call_id=ONE, replace=True, arguments={"command": whole["command"]})
        assert ((await clerk.settled(rig.session, sent))["state"], has_left(rig)) == ("answered", False)


@needs_sandbox
@pytest.mark.slow
async def test_an_interrupt_says_that_it_leaves_and_resuming_takes_the_grant(rig, granted):
    clerk, resume = granted(CLERK), [{"interruptId": ONE, "status": "resolved", "payload": {"approved": True}}]
    async with await rig.worker():
        (interrupt,) = (await ag_ui(rig, clerk, leaving(rig)))["outcome"]["interrupts"]
        assert approval_card.UNSANDBOXED in interrupt["message"] and "command: touch " in interrupt["message"]
        assert interrupt["metadata"] == {"unsandboxed": True}
        assert [one.get("unsandboxed") for one in await clerk.log(rig.session) if one["kind"] == "call"] == [True]
        assert (await ag_ui(rig, clerk, resume=resume), has_left(rig)) == (403, False)
        done = await ag_ui(rig, granted(CLERK | {"unsandboxed"}), resume=resume)
    assert (done["outcome"], has_left(rig)) == ({"type": "success"}, True)


@pytest.mark.slow
async def test_an_interrupt_the_status_and_the_events_have_the_diff(rig, granted):
    clerk, customer = granted(CLERK), granted(())
    async with await rig.worker(policy={"Write": "ask"}):
        await clerk.ask(rig.session, "say Hi")
        (await folder_of(rig) / "a.txt").write_text("old\n")
        await clerk.ask(rig.session, call("Read", path="a.txt"))
        (interrupt,) = (await ag_ui(rig, clerk, call("Write", path="a.txt", content="new\n")))["outcome"]["interrupts"]
    diff = {"state": "whole", "text": "--- a.txt\n+++ a.txt\n@@ -1 +1 @@\n-old\n+new"}
    assert (interrupt["message"], interrupt["metadata"]) == (f"Approve Write?\n{diff['text']}", {"diff": diff})
    assert (await held(rig, customer))["diff"] == diff
    assert [one["diff"] for one in await customer.log(rig.session) if one["kind"] == "diff"] == [diff]
