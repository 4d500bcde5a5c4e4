"""What `authorize` keeps from a customer."""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import dawam
from dawam import Settings
from dawam.frontends.web.access import GRANTS
from support.provider import Call, Fail, Say
from support.rig import until
from support.web import Http, at, folder_of, listening


@dawam.tool(needs_approval=True)
def refund(call: dawam.ToolContext) -> str:
    """Pay back."""
    return f"refunded to {call.context['user']}"


@dawam.tool
async def carrier(call: dawam.ToolContext) -> dawam.Deferred:
    """Wait for a webhook, once the workspace has the file `go`."""
    await until(Path(call.workspace, "go").exists)
    return dawam.Deferred()


def delegate(task):
    return "call Agent " + json.dumps({"task": task})


@pytest.fixture
def user(rig, caller):
    return lambda name, **more: caller(**{"labels": {"user": name + rig.session}, "write": True} | more)


async def listed(http, **query):
    return [one["session"] for one in (await http.get("/sessions", params=query)).json()["summaries"]]


async def statuses(http, session):
    """Of each route on a session."""
    reads = [(), ("answers", "a"), ("events",), ("images", 1, 0)]
    responses = [await http.get(at(session, *rest)) for rest in reads]
    responses += [await http.say(session, "Hi"), await http.control(session, "interrupt")]
    responses += [await http.post(at(session, "forks"), json={"at": 1, "new": f"{session}-copy"})]
    responses += [await http.post("/ag-ui", json={"threadId": session, "runId": "r", "messages": []})]
    return {response.status_code for response in responses}


@pytest.mark.slow
async def test_in_the_manuals_app_a_customer_cannot_approve_their_own_refund(rig):
    names, manual = {}, (Path(__file__).parents[2] / "docs/http.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)

    async def by_cookie(name):
        return name and SimpleNamespace(name=name, shop=rig.session, is_staff=name == "clerk")

    app, session = names["make_app"](rig.client, SimpleNamespace(by_cookie=by_cookie)), rig.session
    async with (
        listening(app) as url,
        await rig.worker(tools=[refund]),
        Http(f"{url}/agent", cookie="login=ann") as ann,
        Http(f"{url}/agent", cookie="login=clerk") as clerk,
    ):
        sent = await ann.say(session, "call refund {}")
        assert (await ann.settled(session, sent, interim=True))["state"] == "waiting"
        assert (await ann.control(session, "approve", call_id="call00001")).status_code == 403
        assert (await ann.control(session, "result", call_id="call00001", text="paid")).status_code == 403
        assert (await clerk.control(session, "approve", call_id="call00001")).status_code == 202
        assert (await ann.settled(session, sent))["text"] == "Heard: refunded to ann"
        assert (await ann.settled(session, await ann.control(session, "interrupt")))["state"] == "answered"
    assert (await rig.items("control"))[0].control.by == "clerk"


@pytest.mark.slow
async def test_anothers_session_and_its_subagent_are_not_seen_listed_or_written(rig, user):
    ann, bob, child = user("ann"), user("bob", grants=GRANTS), f"{rig.session}/call00001"
    async with await rig.worker(expose=["Agent"]):
        await ann.ask(rig.session, delegate("say Done"), id="a")
        await bob.ask(f"{rig.session}-bob", "Hi")
    assert await statuses(bob, rig.session) == await statuses(bob, child) == {404}
    assert await statuses(bob, "x" * 201) == {400}
    assert (await bob.get(at(rig.session))).text == (await bob.get(at("absent"))).text
    assert (await bob.say(f"{rig.session}/call00002", "Hi")).status_code == 404
    assert (await bob.post(at(f"{rig.session}-bob", "forks"), json={"at": 1, "new": child})).status_code == 404
    assert await until(lambda: listed(bob, descendants=True)) == [f"{rig.session}-bob"]
    assert await listed(bob, label=f"user=ann{rig.session}") == []
    assert set(await listed(ann, descendants=True)) == {rig.session, child}
    assert (await ann.log(child))[-1]["kind"] == "closed"
    assert "Send to" in (await ann.say(child, "Hi")).json()["error"]


@pytest.mark.slow
async def test_functions_choose_by_the_real_root_and_not_by_the_look_of_an_id(rig, caller):
    async def is_mine(session):
        return session == rig.session

    labelled = Settings(labels={"test": rig.session})
    reader, stranger = caller(sessions=is_mine, labels=labelled.labels), f"{rig.session}/call00007"
    async with await rig.worker(expose=["Agent"]):
        await rig.client.ask(rig.session, delegate("say Done"), settings=labelled)
        await rig.client.ask(stranger, "Hi", settings=labelled)
    assert (await reader.get(at(f"{rig.session}/call00001"))).json()["parent"] == rig.session
    assert await statuses(reader, stranger) == {404}
    assert set(await until(lambda: listed(reader, descendants=True))) == {rig.session, f"{rig.session}/call00001"}
    assert (await reader.say(rig.session, "Hi")).status_code == 403
    writer = caller(sessions=True, write=is_mine, listing=False)
    assert [(await writer.say(one, "Hi")).status_code for one in (rig.session, stranger)] == [202, 403]
    assert (await writer.get("/sessions")).status_code == 403


@pytest.mark.slow
async def test_of_those_who_start_one_id_at_once_only_one_gets_in(rig, user):
    users = [user(f"u{number}") for number in range(6)]
    async with await rig.worker():
        sent = await asyncio.gather(*(one.say(rig.session, f"say {index}") for index, one in enumerate(users)))
        assert sorted(one.status_code for one in sent) == [202] + [404] * 5
        winner = [one.status_code for one in sent].index(202)
        assert (await users[winner].settled(rig.session, sent[winner]))["text"] == str(winner)
    assert len(await rig.items("input")) == 1


async def start(http, session, input_id):
    signal = {"id": input_id, "type": "external-input", "payload": f"say {input_id}"}
    return (await http.post(at(session, "inputs"), params={"new": True}, json=signal)).status_code


@pytest.mark.slow
@pytest.mark.parametrize("grants", [(), {"workspace"}])
async def test_of_those_who_want_one_name_for_a_new_session_one_gets_it_and_may_retry(rig, caller, user, grants):
    anyone = caller(sessions=True, write=True, grants=grants)
    codes = await asyncio.gather(*(start(anyone, rig.session, str(number)) for number in range(6)))
    assert sorted(codes) == [202] + [409] * 5
    winner = str(codes.index(202))
    assert await start(anyone, rig.session, winner) == 202
    assert await start(user("bob"), rig.session, "b") == 404
    async with await rig.worker():
        await rig.client.wait(rig.session, winner)
        await rig.client.stop(rig.session)
    assert [await start(anyone, rig.session, one) for one in (winner, "late")] == [202, 409]
    assert [one.id for one in await rig.items("input")] == [winner]


async def test_a_start_that_broke_off_before_its_text_can_be_sent_again(rig, anyone):
    await rig.client.create(rig.session, Settings(), input_id="mine")
    assert [await start(anyone, rig.session, one) for one in ("other", "mine")] == [409, 202]


@pytest.mark.slow
async def test_a_fork_that_keeps_the_settings_changes_none_without_its_grant(rig, user):
    ann = user("ann", grants={"fork"})
    async with await rig.worker():
        await ann.ask(rig.session, "say One")
        await rig.client.configure(rig.session, Settings(approvals={"Bash": "deny"}))
        before = await rig.client.status(rig.session)
        looser = await ann.control(rig.session, "fork", at=1, keep_settings=True, settings={"approvals": {}})
        assert looser.status_code == 403
        await ann.settled(rig.session, await ann.control(rig.session, "fork", at=1, keep_settings=True))
        assert "policy denies" in (await ann.ask(rig.session, "bash true"))["text"]
        after = await rig.client.status(rig.session)
    assert (after.workspace, after.labels) == (before.workspace, before.labels)


@pytest.mark.slow
async def test_a_stream_ends_with_no_item_once_the_session_is_anothers(rig, user):
    ann, bob = user("ann"), user("bob")
    async with await rig.worker(), bob.following(rig.session) as early, ann.following(rig.session) as own:
        await ann.ask(rig.session, "say Private")
        await early.reading
        assert early.events == [{"kind": "error", "status": 404, "error": "there is no such session"}]
        await own.sees("answer")
        await rig.client.configure(rig.session, Settings(labels={"user": "another"}))
        assert (await own.sees("error"))["status"] == 404


@pytest.mark.slow
@pytest.mark.parametrize("path", ["call00001", "call00001/call00001"])
async def test_a_customer_answers_a_question_and_may_send_that_again(rig, user, path):
    ann, question = user("ann"), 'call AskUser {"question": "Which?"}'
    async with await rig.worker(expose=["Agent", "AskUser"]):
        sent = await ann.say(rig.session, delegate(question) if "/" in path else question)
        await ann.settled(rig.session, sent, interim=True)
        for _ in range(2):
            assert (await ann.control(rig.session, "result", id="r", call_id=path, text="Blue")).status_code == 202
            assert "Blue" in (await ann.settled(rig.session, sent))["text"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["call00001", pytest.param("call00001/call00001", marks=pytest.mark.slow)])
async def test_a_customer_cannot_give_a_webhooks_result_early_or_late(rig, user, path):
    ann, hook = user("ann"), user("ann", grants={"result"})
    session = rig.session + "/call00001" * ("/" in path)
    async with await rig.worker(tools=[carrier], expose=["Agent", "carrier"]), ann.following(session) as stream:
        sent = await ann.say(rig.session, delegate("call carrier {}") if "/" in path else "call carrier {}")
        for kind in ("call", "waiting"):
            await stream.sees(kind)
            refused = await ann.control(rig.session, "result", call_id=path, text="forged")
            assert (refused.status_code, "no open question" in refused.text) == (403, True)
            (await folder_of(rig) / "go").touch()
        await hook.control(rig.session, "result", call_id=path, text="shipped")
        await stream.sees("result")
        assert stream.of("result")[0]["text"] == "shipped"
        assert (await ann.settled(rig.session, sent))["state"] == "answered"


@pytest.mark.slow
async def test_a_fork_from_before_the_labels_is_still_the_callers(rig, user):
    ann, new = user("ann", grants={"fork"}), f"{rig.session}-new"
    async with await rig.worker():
        await rig.client.ask(rig.session, "say One")
        point = (await rig.items())[-1].seq
        await rig.client.configure(rig.session, Settings(labels={"user": f"ann{rig.session}"}))
        assert (await user("ann").post(at(rig.session, "forks"), json={"at": point, "new": new})).status_code == 403
        assert (await ann.post(at(rig.session, "forks"), json={"at": point, "new": new})).status_code == 201
        await ann.settled(rig.session, await ann.control(rig.session, "fork", at=point))
        for session in (rig.session, new):
            assert (await ann.ask(session, "say Two"))["text"] == "Two"


@pytest.mark.slow
async def test_no_route_shows_the_context_or_the_system_prompt(rig, user):
    session, child = rig.session, f"{rig.session}/call00001"
    secret = Settings(context="SECRET-1", system_prompt="SECRET-2", labels={"user": f"ann{session}", "risk": "high"})
    async with await rig.worker(expose=["Agent", "Bash"], defaults=Settings(system_prompt="SECRET-0")):
        await rig.client.create(session, secret)
        await rig.client.ask(session, delegate("bash true"), overrides=Settings(context="SECRET-3"))
        await rig.client.configure(session, Settings(context="SECRET-4"))
        await rig.client.resume(session, settings=Settings(system_prompt="SECRET-5"))
        await rig.client.compact(session)
        await rig.client.fork(session, len(await rig.items()), settings=Settings(context="SECRET-6"))
        await rig.client.ask(session, "Hi", input_id="a")
    raw = [*await rig.items(), *await rig.items(session=child)]
    holders = {item.kind for item in raw if b"SECRET" in item.to_json()}
    assert holders >= {"opened", "settings", "arrived", "control", "fork", "bounds", "compaction"}
    for details in (False, True):
        http = user("ann", grants={"details"} if details else ())
        events = [*await http.log(session), *await http.log(child)]
        assert [(one["seq"], one["kind"]) for one in events] == [(item.seq, item.kind) for item in raw]
        paths = [at(session), at(child), at(session, "answers", "a"), "/sessions?descendants=true"]
        seen = json.dumps([events, *[(await http.get(path)).raise_for_status().json() for path in paths]])
        assert "SECRET" not in seen
        assert [word in seen for word in (str(rig.workspace), rig.queue, "risk")] == [details] * 3
        assert (await http.get("/sessions", params={"label": "risk=high"})).is_success == details


@pytest.mark.slow
async def test_the_providers_words_on_a_subagents_request_need_details(rig, user):
    rig.provider.script = [Say(calls=[Call("Agent", {"task": "Go"})]), Fail(401, "Flagged: SECRET"), Say("Sorry")]
    run = {"threadId": rig.session, "runId": "r", "messages": [{"id": "a", "role": "user", "content": "Hi"}]}
    async with await rig.worker(expose=["Agent"]):
        for details in (False, True):
            http = user("ann", grants={"details"} if details else ())
            runs = [(await http.post("/ag-ui", json=one)).text for one in (run, run | {"messages": []})]
            seen = [*runs, json.dumps(await http.log(rig.session))]
            assert [("Sorry" in text, "SECRET" in text) for text in seen] == [(True, details)] * 3


async def test_an_unusable_image_starts_no_session(rig, user):
    ann = user("ann")
    refused = await ann.say(rig.session, [{"type": "image", "data": "AAAA"}])
    assert (refused.status_code, "cannot use image 1" in refused.text) == (400, True)
    assert (await ann.get(at(rig.session))).status_code == 404
