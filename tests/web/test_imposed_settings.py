"""`Access.settings` hold for whatever a caller sends, and no grant lets the caller change them."""

import json
from datetime import timedelta

import pytest

from dawam import Access, Settings, UsageError
from dawam.frontends.web import caller as caller_module
from dawam.frontends.web.access import GRANTS, RefusalError
from dawam.session.inputs import inbox
from dawam.session.state import State
from support.rig import until
from support.web import at, folder_of

IMPOSED = Settings(
    workspace="tenants/acme",
    model="chat:small",
    system_prompt="Serve Acme.",
    max_tokens=10**6,
    allow=(),
    fairness_key="acme",
    expire_after=timedelta(days=90),
)
ACME = {"labels": {"tenant": "acme"}, "write": True, "settings": IMPOSED}


def ways_to_give(patch):
    text = {"type": "external-input", "payload": "Hi"}
    for field in ("settings", "overrides"):
        yield text | {field: patch}
        yield {"type": "control", "payload": {"action": "continue"}, field: patch}
    for control in ({"action": "settings"}, {"action": "continue"}, {"action": "fork", "at": 1}):
        yield {"type": "control", "payload": control | {"settings": patch}}


def admit(signal):
    return Access(**ACME, grants=GRANTS).admit(inbox.read_input(json.dumps({"id": "a"} | signal)))


@pytest.mark.parametrize("name", [*sorted(IMPOSED.model_fields_set), "fallback_models"])
def test_no_grant_lets_a_caller_name_an_imposed_setting(name):
    for signal in ways_to_give({name: None}):
        with pytest.raises(RefusalError, match=f"{name}, which the host has set"):
            admit(signal)


def test_other_settings_follow_the_grants():
    assert [admit(signal)["id"] for signal in ways_to_give({"effort": "low"})] == ["a"] * 7


def test_an_approval_cannot_add_to_an_imposed_allow():
    with pytest.raises(RefusalError, match="allow"):
        admit({"type": "control", "payload": {"action": "approve", "call_id": "call00001", "always": True}})


@pytest.mark.parametrize("folder", ["", ".", "/", "tenants/", "tenants/.", "acme/../globex", "dawam-sessions"])
def test_a_folder_that_leads_to_other_tenants_is_refused(folder):
    with pytest.raises(UsageError, match="workspace"):
        Access(sessions=True, settings=Settings(workspace=folder))


def test_settings_of_another_type_are_refused():
    with pytest.raises(UsageError, match=r"dawam\.Settings, not dict"):
        Access(sessions=True, settings={"max_cost": 5})


async def settings_of(rig, session=None):
    return State.of(await rig.items(session=session)).configuration.settings


async def assert_imposed(rig, session=None):
    wanted = IMPOSED.model_dump(exclude_unset=True) | {"workspace": str(rig.workspace / "tenants/acme")}
    assert (await settings_of(rig, session)).model_dump(include=set(wanted)) == wanted
    assert (rig.provider.requests[-1].model, rig.provider.requests[-1].system[:11]) == ("small", "Serve Acme.")


@pytest.mark.slow
async def test_a_new_session_gets_them_and_its_folder_is_made(rig, caller):
    http = caller(**ACME, grants=GRANTS)
    async with await rig.worker(expose=["*", "Agent"]):
        await http.ask(rig.session, "bash echo 1 > made")
        assert (rig.workspace / "tenants/acme/made").exists()
        await assert_imposed(rig)

        await http.ask(rig.session, 'call Agent {"task": "say Hi"}')
        assert len(await rig.items("settings")) == 1
        assert (await settings_of(rig, child := f"{rig.session}/call00002")).fairness_key == "acme"
        assert (await http.say(child, "say Hi")).status_code == 403
        assert "Serve Acme" not in json.dumps(await http.log(rig.session))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["text", "ag-ui", "vercel-ai", "answer", "settings", "fork", "fork beside"])
async def test_a_session_that_is_older_gets_them_before_its_next_turn(rig, caller, way):
    http, session = caller(**ACME, grants={"fork", "settings", "max_turns"}), rig.session
    earlier = Settings(labels={"tenant": "acme", "customer": "ann"}, model="chat:large")
    async with await rig.worker(expose=["AskUser"]):
        if way == "answer":
            sent = await rig.client.send(session, 'call AskUser {"question": "Why?"}', settings=earlier)
            await until(lambda: rig.items("waiting"))
            await http.control(session, "result", call_id="call00001", text="So")
            await rig.client.answer(session, sent, wait=30)
        else:
            await rig.client.ask(session, "say Hi", settings=earlier)
        if way == "text":
            await http.ask(session, "say Hi")
        elif way == "ag-ui":
            message = {"id": "m", "role": "user", "content": "say Hi"}
            await http.post("/ag-ui", json={"threadId": session, "runId": "r", "messages": [message]})
        elif way == "vercel-ai":
            message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "say Hi"}]}
            await http.post("/vercel-ai", json={"id": session, "messages": [message], "trigger": "submit-message"})
        elif way == "settings":
            await http.settled(session, await http.control(session, "settings", settings={"max_turns": 9}))
        elif way == "fork":
            await http.settled(session, await http.control(session, "fork", at=1))
        elif way == "fork beside":
            await http.post(at(session, "forks"), json={"at": 1, "new": (session := f"{session}-new")})
        if way in ("settings", "fork", "fork beside"):
            await rig.client.ask(session, "say Hi")
    await assert_imposed(rig, session)
    assert await rig.client.labels(session) == earlier.labels


@pytest.mark.slow
async def test_an_answer_is_not_sent_until_a_worker_has_accepted_them(rig, caller, monkeypatch):
    answer = {"id": "a", "type": "control", "payload": {"action": "result", "call_id": "call00001", "text": "So"}}
    unpriced, acme = caller(**ACME | {"settings": Settings(max_cost=5)}), caller(**ACME)
    async with await rig.worker(expose=["AskUser"]):
        earlier = Settings(labels=ACME["labels"])
        sent = await rig.client.send(rig.session, 'call AskUser {"question": "Why?"}', settings=earlier)
        await rig.client.answer(rig.session, sent, wait=30, interim=True)
        refused = await unpriced.post(at(rig.session, "inputs"), json=answer)
        assert (refused.status_code, "price" in refused.text) == (409, True)
    with monkeypatch.context() as patched:
        patched.setattr(caller_module, "_IMPOSING_SECONDS", 0.1)
        assert (await acme.post(at(rig.session, "inputs"), json=answer)).status_code == 503
    assert (await rig.client.answer(rig.session, "a")).state == "unknown"
    async with await rig.worker(expose=["AskUser"]):
        assert (await acme.post(at(rig.session, "inputs"), json=answer)).status_code == 202
        await rig.client.answer(rig.session, sent, wait=30)
    await assert_imposed(rig)


@pytest.mark.slow
async def test_without_a_workspace_a_session_has_its_own_folder_and_labels_add_up(rig, caller):
    settings = Settings(workspace=None, labels={"plan": "free"})
    http = caller(labels={"tenant": "acme"}, write=True, settings=settings, grants={"labels"})
    async with await rig.worker(expose=[]):
        await http.ask(rig.session, "say Hi", settings={"labels": {"plan": "gold", "topic": "tax"}})
        await http.ask(rig.session, "say Hi")
    assert (await folder_of(rig)).parent == rig.workspace / "dawam-sessions"
    assert await rig.client.labels(rig.session) == {"tenant": "acme", "plan": "free", "topic": "tax"}


@pytest.mark.slow
async def test_going_back_changes_neither_the_fairness_key_nor_the_expiry(rig, caller):
    http, fork = caller(sessions=True, write=True, grants={"fork"}), f"{rig.session}-new"
    async with await rig.worker(expose=[]):
        await rig.client.ask(rig.session, "say Hi", settings=Settings(fairness_key="gold"))
        point = (await rig.client.status(rig.session)).seq
        await rig.client.ask(rig.session, "say Hi", settings=Settings(fairness_key=None, expire_after=3600))
        await http.post(at(rig.session, "forks"), json={"at": point, "new": fork})
        await http.settled(rig.session, await http.control(rig.session, "fork", at=point))
        for session in (rig.session, fork):
            await http.ask(session, "say Hi")
            settings = await settings_of(rig, session)
            assert (settings.fairness_key, settings.expire_after) == (None, timedelta(hours=1))
        with pytest.raises(UsageError, match="expire_after: it belongs to the whole session"):
            await rig.client.ask(rig.session, "say Hi", overrides=Settings(expire_after=None))


@pytest.mark.slow
async def test_an_imposed_plan_cannot_be_lifted(rig, caller):
    http = caller(**ACME | {"settings": Settings(workspace="acme", plan=True)}, grants=GRANTS)
    async with await rig.worker():
        await http.ask(rig.session, "say Hi")
        for signal in ways_to_give({"plan": False}):
            assert (await http.post(at(rig.session, "inputs"), json={"id": "a"} | signal)).status_code == 403
        await http.settled(rig.session, await http.control(rig.session, "fork", at=1))
        await http.ask(rig.session, "bash echo 1 > made")
    assert "present your plan" in (await rig.items("result"))[-1].text
    assert not (rig.workspace / "acme/made").exists()
