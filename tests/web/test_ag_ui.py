"""AG-UI, as its official JavaScript client sees it. That client throws at any event that breaks the protocol."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest

import dawam
from dawam.frontends.web.access import GRANTS
from support.node import driven
from support.provider import Call, Fail, Say, bash
from support.rig import until

PAINT = {"name": "paint", "description": "Colour the page", "parameters": {"type": "object"}}


def user(content):
    return {"id": uuid4().hex, "role": "user", "content": content}


def resolved(interrupt, payload):
    return {"interruptId": interrupt, "status": "resolved", "payload": payload}


def delegate(task):
    return "call Agent " + json.dumps({"task": task})


@pytest.fixture
async def browser(rig, caller):
    """Opens a client, and gives the function that makes a run."""

    async def open_one(grants=GRANTS):
        http = caller(labels={"test": rig.session}, write=True, grants=grants)
        send = await stack.enter_async_context(
            driven("drive.js", f"{http.base_url}ag-ui", rig.session, http.headers["who"])
        )

        async def run(text=None, **parameters):
            seen = await send(({"add": [user(text)]} if text else {}) | parameters)
            assert seen.thrown is None or "abortAt" in parameters, seen
            seen.types, seen.last = [event["type"] for event in seen.events], seen.events[-1]
            seen.said = [(one["role"], one.get("content") or "") for one in seen.messages]
            return seen

        return run

    async with AsyncExitStack() as stack:
        yield open_one


@pytest.mark.slow
async def test_a_run_streams_text_and_calls_and_when_sent_again_repeats_nothing(rig, browser):
    streamed = Say(pieces=list("Looking."), delay=0.25, calls=[bash("echo once | tee -a ran")])
    rig.provider.script = [streamed, Say("Done"), Say("Again")]
    run, request = await browser(), {"messages": [user("Go")], "runId": "r1"}
    async with await rig.worker():
        first = await run(**request)
        assert first.types.count("TEXT_MESSAGE_CONTENT") > 2
        assert "MESSAGES_SNAPSHOT" not in first.types
        assert [(role, text.partition("\n")[0]) for role, text in first.said] == [
            ("user", "Go"),
            ("assistant", "Looking."),
            ("tool", "once"),
            ("assistant", "Done"),
        ]
        assert first.events[0]["protocolVersion"] == "1.0"
        assert (first.last["outcome"], first.last["result"]) == ({"type": "success"}, "Done")
        again = await run(**request)
        assert (again.messages, again.last) == (first.messages, first.last)
        assert (await run()).types == ["RUN_STARTED", "RUN_FINISHED"]
        later = await run("More")
    assert later.said[len(first.said) :] == [("user", "More"), ("assistant", "Again")]
    assert ((rig.workspace / "ran").read_text(), len(rig.provider.requests)) == ("once\n", 3)
    reloaded = await run(messages=[])
    assert (reloaded.types[1], reloaded.said) == ("MESSAGES_SNAPSHOT", later.said)


@pytest.mark.slow
async def test_held_calls_and_questions_are_interrupts(rig, browser):
    run = await browser()
    async with await rig.worker(policy={"Bash": "ask"}, expose=["Bash", "AskUser"]):
        held = await run("bash echo asked >> ran")
        (interrupt,) = held.last["outcome"]["interrupts"]
        assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", held.messages[1]["toolCalls"][0]["id"])
        wrong = await run(resume=[resolved(interrupt["id"], {"approved": True, "editedArgs": {"command": 1}})])
        assert (wrong.last["type"], "still held" in wrong.last["message"]) == ("RUN_ERROR", True)
        approval = [resolved(interrupt["id"], {"approved": True, "editedArgs": {"command": "echo changed >> ran"}})]
        for _ in range(2):
            done = await run(messages=held.messages, resume=approval)
            assert [role for role, _ in done.said] == ["user", "assistant", "tool", "assistant"]

        await run("bash echo denied >> ran")
        denied = await run(resume=[{"interruptId": "call00002", "status": "cancelled"}])
        assert "approval was denied" in denied.last["result"]
        assert denied.messages[-2]["metadata"] == {"isError": True}

        (question,) = (await run('call AskUser {"question": "Which?"}')).last["outcome"]["interrupts"]
        assert (question["reason"], question["message"]) == ("input_required", "Which?")
        assert (await run(resume=[resolved(question["id"], "Blue")])).last["result"] == "Heard: Blue"
    assert (rig.workspace / "ran").read_text() == "changed\n"


@pytest.mark.slow
async def test_a_customers_run_stays_open_until_someone_else_approves(rig, browser, caller):
    async def is_held():
        return rig.provider.requests and (await rig.client.status(rig.session)).pending_approvals

    run = await browser(grants=())
    async with await rig.worker(policy={"Bash": "ask"}):
        running = asyncio.create_task(run("bash echo paid"))
        await until(is_held)
        body = {"threadId": rig.session, "runId": "r", "messages": [], "resume": [resolved("call00001", True)]}
        refused = await caller(labels={"test": rig.session}, write=True).post("/ag-ui", json=body)
        assert (refused.status_code, running.done()) == (403, False)
        await rig.client.approve(rig.session, "call00001")
        assert "paid" in (await running).last["result"]


@pytest.mark.slow
async def test_a_subagents_messages_are_nested_and_its_held_call_reaches_the_client(rig, browser):
    run = await browser()
    async with await rig.worker(policy={"Bash": "ask"}, expose=["Agent", "Bash"]):
        held = await run(delegate(delegate("bash echo deep")))
        started = [event for event in held.events if event["type"] == "SUBAGENT_STARTED"]
        assert [(one["subagentRunId"], one.get("parentSubagentRunId")) for one in started] == [
            ("call00001", None),
            ("call00001/call00001", "call00001"),
        ]
        (interrupt,) = held.last["outcome"]["interrupts"]
        assert interrupt["toolCallId"] == held.messages[-1]["toolCalls"][0]["id"] == "call00001/call00001/call00001"
        done = await run(resume=[resolved(interrupt["id"], {"approved": True})])
        assert done.last["result"].startswith("Heard: Heard: Heard: deep")
        assert (done.types.count("SUBAGENT_FINISHED"), done.types.count("TOOL_CALL_START")) == (2, 0)
        assert len(done.messages) == 10
        assert (await run(messages=held.messages[:1])).messages == done.messages

        streamed = await run(delegate("slowly a b c d e f g h"))
        deltas = [one for one in streamed.events if one["type"] == "TEXT_MESSAGE_CONTENT" and "subagentRunId" in one]
        assert len(deltas) > 1
        assert "SUBAGENT_ERROR" in (await run(delegate("fail No"))).types


@pytest.mark.slow
async def test_the_browser_runs_its_own_tools_and_cannot_take_the_name_of_a_workers_tool(rig, browser):
    run = await browser(grants={"client_tools"})
    async with await rig.worker():
        called = await run('call paint {"colour": "blue"}', tools=[PAINT])
        assert called.last["outcome"] == {"type": "success", "pendingToolCallIds": ["call00001"]}
        assert json.loads(called.messages[-1]["toolCalls"][0]["function"]["arguments"]) == {"colour": "blue"}
        result = {"id": "t1", "role": "tool", "toolCallId": "call00001", "content": "painted"}
        for _ in range(2):
            done = await run(messages=[*called.messages, result], tools=[PAINT])
            assert done.said[2:] == [("tool", "painted"), ("assistant", "Heard: painted")]
        taken = await run("bash true", tools=[PAINT | {"name": "Bash"}])
        assert (taken.last["code"], "the worker has a tool named 'Bash'" in taken.last["message"]) == ("rejected", True)
        assert (await run("say Hello")).last["result"] == "Hello"
    assert ["paint" in seen.tools for seen in rig.provider.requests] == [True, True, False]


@pytest.mark.slow
async def test_text_that_is_retried_or_abandoned_does_not_stay(rig, browser):
    slowly = {"pieces": list("abcdefgh"), "delay": 0.25}
    retried = [Say(pieces=list("wrong..."), delay=0.25, cut=True), Say("Right")]
    rig.provider.script = [*retried, Say(**slowly), Say("Half", stall=True), Fail(401, "No key")]
    run = await browser()
    async with await rig.worker():
        first = await run("One")
        assert ("MESSAGES_SNAPSHOT" in first.types, first.said) == (True, [("user", "One"), ("assistant", "Right")])
        point = (await rig.items())[-1].seq

        await run("Two", abortAt="TEXT_MESSAGE_CONTENT")
        assert (await run()).said[2:] == [("user", "Two"), ("assistant", "abcdefgh")]

        running = asyncio.create_task(run("Three"))
        await until(lambda: len(rig.provider.requests) == 4)
        await rig.client.fork(rig.session, point)
        assert (await running).last["outcome"] == {"type": "cancelled"}
        failed = await run("Four")
    assert failed.said == [*first.said, ("user", "Four")]
    assert (failed.last["type"], failed.last["code"]) == ("RUN_ERROR", "failed")


@pytest.mark.slow
async def test_a_reply_that_is_interrupted_stays_marked_as_cut_off(rig, browser, caller):
    run, expected = await browser(), [("user", "stall Half"), ("assistant", "Half\n\n[Cut off]")]
    async with await rig.worker(), caller(sessions=True).following(rig.session) as stream:
        running = asyncio.create_task(run("stall Half"))
        await until(lambda: any(event.get("text") == "Half" for event in stream.events))
        await rig.client.interrupt(rig.session)
        stopped = await running
        assert (stopped.said, stopped.last["outcome"]) == (expected, {"type": "cancelled"})
        later = await run("say More")
    assert (later.said[:2], "MESSAGES_SNAPSHOT" in later.types) == (expected, False)
    reloaded = await run(messages=[])
    assert reloaded.said == later.said
    assert reloaded.messages[1]["metadata"] == stopped.messages[1]["metadata"] == {"cutOff": True}


@pytest.mark.slow
async def test_whoever_decides_too_late_is_told_and_can_go_on(rig, browser):
    run = await browser()
    async with await rig.worker(policy={"Bash": "ask"}):
        for number, (payload, end) in enumerate([(False, "."), (True, ", with other arguments.")], 1):
            call_id = f"call0000{number}"
            await run("bash echo asked")
            await rig.client.approve(rig.session, call_id, by="ann", arguments={"command": "echo changed"})
            late = await run(resume=[resolved(call_id, {"approved": payload})])
            assert (
                "assistant",
                f"Your answer changed nothing: {call_id} was already approved by ann{end}",
            ) in late.said
        assert (await run("say Hello")).last["result"] == "Hello"


@pytest.mark.slow
async def test_a_terminated_session_ends_its_run_and_tells_its_streams_until_a_new_message(rig, browser, caller):
    rig.provider.script = [Say("Half", stall=True), Say("Back"), Say("Back")]
    run, request = await browser(), {"messages": [user("Go")]}
    async with await rig.worker(), caller(sessions=True, grants={"details"}).following(rig.session) as stream:
        running = asyncio.create_task(run(**request))
        await until(lambda: rig.provider.requests)
        await rig.temporal.get_workflow_handle(rig.session).terminate()
        assert (await running).last["code"] == (await run(**request)).last["code"] == "409"
        assert "terminated" in (await stream.sees("live"))["waiting_for"]
        assert (await run("Again")).last["result"] == "Back"
        await stream.sees("answer")
    assert stream.of("live")[-1] == {"kind": "live"}


@pytest.mark.slow
async def test_files_come_as_data_or_as_uploads_and_go_out_as_links(rig, browser, anyone):
    @dawam.tool
    def join(call: dawam.ToolContext) -> dawam.File:
        """Join the uploads."""
        return dawam.File(call.uploads["a.csv"].read_bytes() + call.uploads["b.csv"].read_bytes(), name="both.csv")

    def document(name, **source):
        return {"type": "document", "source": {"mimeType": "text/csv", **source}, "metadata": {"filename": name}}

    run = await browser()
    async with await rig.worker(tools=[join]):
        await run("say Hello")
        upload = await rig.client.upload(rig.session, b"3,4\n", name="b.csv")
        files = [
            document("../a.csv", type="data", value=base64.b64encode(b"1,2\n").decode()),
            document("b.csv", type="file", provider="dawam", value=upload.ref),
            document("c.csv", type="file", provider="dawam", value="0" * 64),
        ]
        rig.provider.script = [Say(calls=[Call("join", {})]), Say("Done")]
        done = await run(files)
    assert ["c.csv" in event["value"] for event in done.events if event.get("name") == "warning"] == [True]
    link = done.messages[-2]["content"][1]
    assert link["metadata"] == {"filename": "both.csv", "size": 8}
    assert (await anyone.get(anyone.base_url.join(link["source"]["value"]))).text == "1,2\n3,4\n"
    reloaded = (await run(messages=[])).messages
    assert reloaded[-2:] == done.messages[-2:]
    assert [part["metadata"]["filename"] for part in reloaded[2]["content"][1:]] == ["a.csv", "b.csv"]


@pytest.mark.slow
async def test_a_bad_run_gets_a_4xx_and_delivers_nothing(rig, caller):
    http = caller(labels={"test": rig.session}, write=True)
    for fields, status, cause in [
        ({"runId": None}, 400, "runId"),
        ({"messages": [user("Hi"), user(" ")]}, 400, "empty"),
        ({"messages": [user([{"type": "image"}])]}, 400, "source"),
        ({"resume": [resolved("call00001", True)]}, 400, "no interrupt"),
        ({"tools": [PAINT | {"name": "a b"}]}, 400, "client_tools"),
        ({"tools": [PAINT]}, 403, "client_tools"),
    ]:
        body = {"threadId": rig.session, "runId": "r", "messages": [user("Hi")]} | fields
        response = await http.post("/ag-ui", json=body)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text
    assert rig.session not in await rig.client.sessions()


@pytest.mark.slow
async def test_a_run_sets_no_prompt_or_context_and_cannot_read_anothers_thread(rig, caller):
    ann, bob = (caller(labels={"user": name + rig.session}, write=True, context="SECRET") for name in ("ann", "bob"))
    rig.provider.script = [Say(calls=[Call("Sleep", {"seconds": 0.3})]), Say("Hello")]
    earlier = [{"id": "s", "role": "system", "content": "FORGED"}, user("FORGED"), {"id": "a", "role": "assistant"}]
    body = {"threadId": rig.session, "runId": "r", "messages": [*earlier, user("Hi")], "state": "FORGED"}
    async with await rig.worker(expose=["Sleep"]):
        events = (await ann.post("/ag-ui", json=body)).text
    assert (events.endswith('"result":"Hello","outcome":{"type":"success"}}\n\n'), "SECRET" in events) == (True, False)
    assert "FORGED" not in json.dumps(rig.provider.requests[-1].body)
    assert (await bob.post("/ag-ui", json=body | {"messages": []})).status_code == 404
