"""Finding sessions in Temporal's visibility."""

import asyncio
import base64
import json
import shlex
import uuid
from base64 import b64encode
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.api.operatorservice.v1 import RemoveSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode

from dawam import Settings, UnknownSessionError, UsageError
from dawam.activities import search_attributes
from dawam.embedded.temporal_cli import temporal_binary
from support.durable import control, echo, ended, handle, histories, replay, roll_over, run_id, task_failures
from support.provider import Call, Say, bash
from support.rig import until

UPSERTS = (EventType.EVENT_TYPE_UPSERT_WORKFLOW_SEARCH_ATTRIBUTES, EventType.EVENT_TYPE_WORKFLOW_PROPERTIES_MODIFIED)


async def finds(rig, expected, **filters):
    """Wait until just these sessions are found, in this order, and return their summaries."""
    found = []

    async def is_so():
        found[:] = [one async for one in rig.client.find(**filters)]
        return [one.session for one in found] == expected

    await until(is_so)
    return found


@pytest.mark.slow
async def test_session_is_found_once_by_its_latest_labels_and_state_through_resumes_and_rollovers(rig):
    rig.provider.script, session = echo, rig.session
    rig.setenv(DAWAM_ROLLOVER_EVENTS=60)
    old, new = {"tenant": f"old-{session}"}, {"tenant": session, "topic": "refund"}
    await rig.client.send(session, "Hello", settings=Settings(labels=old))
    assert await rig.client.labels(session) == old
    async with await rig.worker():
        await finds(rig, [session], labels=old, state="idle")
        await rig.client.stop(session)
        await ended(rig)
    await rig.client.send(session, "Again", settings=Settings(labels=new))
    await finds(rig, [session], labels=old, state="closed")
    first = await run_id(rig)
    async with await rig.worker():
        await finds(rig, [session], labels=new, state="idle")
        await roll_over(rig)
        (summary,) = await finds(rig, [session], labels={"tenant": session}, state="idle", held=False)
        assert (summary.labels, summary.usage.turns, summary.held, summary.parent) == (new, 2, (), None)
        await finds(rig, [], labels=old)
    started = (await histories(rig, first))[1].events[0].workflow_execution_started_event_attributes
    assert session in started.search_attributes.indexed_fields["DawamLabels"].data.decode()
    assert json.loads(started.memo.fields["summary"].data)["labels"] == new
    await replay(rig, first)
    await handle(rig).terminate()
    (summary,) = await finds(rig, [session], labels=new, state="closed")
    assert (summary.state, await rig.client.labels(session)) == ("closed", new)
    await finds(rig, [], labels=new, state="idle")
    await rig.client.fork(
        session, (await rig.client.status(session)).seq, new=f"{session}-b", settings=Settings(labels=old)
    )
    assert await rig.client.labels(f"{session}-b") == old
    with pytest.raises(UnknownSessionError):
        await rig.client.labels(f"{session}-c")


async def test_session_with_a_quote_in_its_id_is_found_while_its_resume_awaits_a_worker(rig):
    rig.provider.script = echo
    session, labels = f'{rig.session}"x', {"of": rig.session}
    async with await rig.worker():
        await rig.client.ask(session, "One", settings=Settings(labels=labels))
        await rig.client.stop(session)
    await rig.client.send(session, "Two")
    await finds(rig, [session], labels=labels)


async def test_removed_session_is_not_found_while_temporal_has_yet_to_delete_it(rig, monkeypatch):
    labels = {"test": rig.session}
    async with await rig.worker():
        await rig.client.send(rig.session, "Hello", settings=Settings(labels=labels))
        await rig.client.stop(rig.session)
        await ended(rig)
    await finds(rig, [rig.session], labels=labels, state="closed")
    store = rig.client._connection.store
    (key,) = await store.keys("heads")
    head = await store.get(key)
    await store.put(key, b"damaged")
    assert len((await rig.client.find_page(labels=labels)).summaries) == 1
    await store.put(key, head)
    monkeypatch.setattr("dawam.store.log.workflow_runs.delete", lambda *_: asyncio.sleep(0))
    await rig.client.remove(rig.session)
    assert (await rig.client.find_page(labels=labels)).summaries == ()


@pytest.mark.parametrize(
    "wrong",
    [{"labels": "tenant=acme"}, {"labels": ""}, {"held": "false"}, {"size": "5"}, {"failed": "no"}, {"order": "size"}],
)
async def test_filter_of_the_wrong_type_is_refused_by_name(rig, wrong):
    with pytest.raises(UsageError, match=f"^{next(iter(wrong))}: "):
        await rig.client.find_page(**wrong)


@pytest.mark.slow
async def test_label_text_stays_text_and_pages_come_newest_first(rig):
    rig.provider.script, ours = echo, {"test": rig.session}
    values = [
        "acme",
        "Acme",
        "acme corp",
        "it's",
        'a "b"',
        "a\\",
        "x' OR 'a'='a",
        "a=b",
        "Zürich",
        "مرحبا",
        "a♡b",
        "%",
        "=+",
    ]
    longest = {f"{n:x}" * 64: "😀" * 256 for n in range(15)}
    labels = [*({"k": value} for value in values), {"k=a": "b"}, longest, {f"{n:x}": "v" * 116 for n in range(15)}]
    sessions = [f"{rig.session}-'\\{n}" for n in range(len(labels))]
    async with await rig.worker():
        for session, own in zip(sessions, labels, strict=True):
            await rig.client.ask(session, "Hi", settings=Settings(labels=ours | own))
        for session, own in zip(sessions, labels, strict=True):
            await finds(rig, [session], labels=ours | own, state="idle")
        for _ in range(3):
            await rig.client.ask(sessions[0], "Again")
            await rig.client.stop(sessions[0])
        await finds(rig, sessions[::-1], labels=ours)
    pages = [await rig.client.find_page(labels=ours, size=5)]
    while pages[-1].next:
        pages.append(await rig.client.find_page(labels=ours, size=5, page=pages[-1].next))
    assert [one.session for page in pages for one in page.summaries] == sessions[::-1]
    assert [len(page.summaries) for page in pages] == [5, 5, 5, 1]
    with pytest.raises(UsageError, match="page"):
        await rig.client.find_page(labels=ours, page=base64.urlsafe_b64encode(b"{}").decode())
    for wrong in ({"page": "é"}, {"page": "AAAA"}, {"size": 0}, {"state": "x' OR 'a'='a"}, {"labels": {"k": None}}):
        with pytest.raises(UsageError, match=next(iter(wrong))):
            await rig.client.find_page(**wrong)


@pytest.mark.slow
async def test_root_is_found_while_a_descendant_has_a_held_call_or_a_question_and_only_labels_are_in_the_clear(rig):
    def script(request):
        if request.turn:
            return Say("Done")
        own = [bash("echo secret"), Call("AskUser", {"question": "Which secret?"})]
        return Say(calls=[Call("Agent", {"task": "Help"})] if request.user_texts[0] == "Go secret" else own)

    rig.setenv(DAWAM_ENCRYPTION_KEYS="k1:" + b64encode(b"k" * 32).decode())
    rig.provider.script, rig.client = script, await rig.connect()
    root, ours = rig.session, {"tenant": rig.session}
    async with await rig.worker(expose=["Agent", "Bash", "AskUser"], policy={"Bash": "ask"}):
        sent = await rig.client.send(root, "Go secret", settings=Settings(labels=ours))

        async def both():
            return [one.held async for one in rig.client.find(labels=ours, held=True) if len(one.held) == 2]

        ((approval, question),) = await until(both)
        assert (approval.preview, question.detail) == ("echo secret", "Which secret?")
        await finds(rig, [root], labels=ours, held=True, descendants=True)
        await finds(rig, [root], labels=ours)
        child, top = await finds(rig, [f"{root}/call00001", root], labels=ours, descendants=True)
        assert (child.parent, child.labels, child.title, top.title) == (root, ours, "Help", "Go secret")
        (row,) = [one async for one in rig.temporal.list_workflows(f"DawamLabels='tenant={root}' AND DawamHeld=true")]
        assert b"secret" not in row.raw_info.SerializeToString()
        await rig.client.deny(root, approval.call_id)
        await rig.client.complete(root, question.call_id, "None")
        await rig.client.wait(root, sent)
        await finds(rig, [], labels=ours, held=True)
        await rig.client.stop(root)
        await ended(rig)
    assert not any(b"secret" in event.SerializeToString() for event in (await handle(rig).fetch_history()).events)


@pytest.mark.slow
async def test_turns_add_no_upsert_and_no_probe(rig, monkeypatch):
    async def counted(temporal, problem=search_attributes.problem, **options):
        probes.append(1)
        return await problem(temporal, **options)

    probes = []
    monkeypatch.setattr(search_attributes, "problem", counted)
    rig.provider.script = lambda request: Say("Done") if request.turn >= 4 else Say(calls=[bash("true")])
    async with await rig.worker():
        await rig.client.ask(rig.session, "Go")
        await rig.client.ask(rig.session, "Again")
    events = [event.event_type for event in (await handle(rig).fetch_history()).events]
    # One for each change of state, and one as the cost turns out unknown. The memo also gets the store's id.
    assert ([events.count(kind) for kind in UPSERTS], len(rig.provider.requests), probes) == ([5, 6], 6, [1])


async def bare_namespace(rig):
    name = f"bare-{uuid.uuid4().hex[:8]}"
    request = RegisterNamespaceRequest(namespace=name, workflow_execution_retention_period=timedelta(days=1))
    await rig.temporal.workflow_service.register_namespace(request)
    rig.setenv(TEMPORAL_NAMESPACE=name)
    rig.provider.script, rig.client = echo, await rig.connect()
    rig.temporal = rig.client._connection.temporal

    async def is_ready():
        try:
            return await rig.temporal.count_workflows()
        except RPCError:
            return False

    await until(is_ready)
    return name


async def run_temporal(rig, *arguments):
    process = await rig.start(temporal_binary(), *arguments).ended()
    assert process.code == 0, process.err


def refuse(monkeypatch, service, method):
    async def refused(*_, **__):
        raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")

    monkeypatch.setattr(service, method, refused)


@pytest.mark.slow
async def test_workers_register_the_attributes_and_the_first_session_is_found(rig):
    await bare_namespace(rig)
    await asyncio.gather(*(search_attributes.register(rig.temporal) for _ in range(2)))
    assert await search_attributes.problem(rig.temporal, querying="always") is None
    await bare_namespace(rig)
    async with await rig.worker():
        await rig.client.ask(rig.session, "One", settings=Settings(labels={"tenant": "acme"}))
        await finds(rig, [rig.session], labels={"tenant": "acme"}, state="idle")
    assert task_failures([await handle(rig).fetch_history()]) == []


@pytest.mark.slow
@pytest.mark.parametrize("operator_api", ["open", "closed"])
async def test_sessions_run_before_the_attributes_are_registered_and_after_one_is_removed(
    rig, monkeypatch, pytestconfig, operator_api
):
    namespace, ours = await bare_namespace(rig), {"tenant": "acme"}
    monkeypatch.setattr(search_attributes, "RECHECK_SECONDS", 0)
    refuse(monkeypatch, type(rig.temporal.operator_service), "add_search_attributes")
    if operator_api == "closed":
        refuse(monkeypatch, type(rig.temporal.operator_service), "list_search_attributes")

    async def do_as_find_says():
        with pytest.raises(UsageError, match="lacks search attributes") as raised:
            await rig.client.find_page(labels=ours)
        await run_temporal(rig, *shlex.split(str(raised.value).splitlines()[-1])[1:])

    async def is_found():
        await rig.client.ask(rig.session, "Two")
        with suppress(UsageError):  # A production server's caches take some seconds to learn of an attribute.
            return (await rig.client.find_page(labels=ours, state="idle")).summaries

    async def is_missed():
        return not await search_attributes._can_query(rig.temporal, ["DawamHeld"])

    async def remove():
        request = RemoveSearchAttributesRequest(namespace=namespace, search_attributes=["DawamHeld"])
        await rig.temporal.operator_service.remove_search_attributes(request)
        await until(is_missed)

    async def has_rolled_over():
        return await run_id(rig) != first

    async def move():
        """It ends the run, and changes nothing in the summary."""
        await handle(rig).signal("input", control("move", "move", task_queue=f"{rig.queue}-b"))

    async with asyncio.timeout(60), await rig.worker(), await rig.worker(task_queue=f"{rig.queue}-b"):
        await rig.client.ask(rig.session, "One", settings=Settings(labels=ours))
        first = await run_id(rig)
        # Without the operator API, a worker learns from one failed task that the attributes are missing.
        failures = int(operator_api == "closed")
        assert (await rig.client.labels(rig.session), len(task_failures(await histories(rig, first)))) == (
            ours,
            failures,
        )
        for goes_on in (lambda: rig.client.ask(rig.session, "Three"), move):
            await do_as_find_says()
            await until(is_found)
            await remove()
            await goes_on()
        await until(has_rolled_over)
        assert (await rig.client.ask(rig.session, "Four")).text == "re: Four"
    # One for each removal, and at most the first task of each of the two workers.
    # A production server's caches may let a task pass that sets a removed attribute.
    fewest = 0 if pytestconfig.getoption("--default-server") else 2
    assert fewest <= len(task_failures(await histories(rig, first))) <= 2 + 2 * failures
    await replay(rig, first)


@pytest.mark.slow
async def test_sessions_run_when_an_attribute_has_the_wrong_type_that_no_probe_can_see(rig, monkeypatch):
    wrong = [word.replace("Bool", "Int") for word in search_attributes.registration(await bare_namespace(rig))]
    await run_temporal(rig, *wrong)
    with pytest.raises(UsageError, match="First remove DawamHeld, whose type is wrong"):
        await rig.client.find_page()
    refuse(monkeypatch, type(rig.temporal.operator_service), "list_search_attributes")
    async with asyncio.timeout(60), await rig.worker():
        assert [(await rig.client.ask(rig.session, text)).text for text in "ab"] == ["re: a", "re: b"]
    assert len(task_failures([await handle(rig).fetch_history()])) in (1, 2)


async def test_session_runs_when_every_probe_is_refused(rig, monkeypatch):
    rig.provider.script = echo
    refuse(monkeypatch, search_attributes, "problem")
    async with await rig.worker():
        await rig.client.ask(rig.session, "Hi", settings=Settings(labels={"a": "b"}))
    assert await rig.client.labels(rig.session) == {"a": "b"}
    assert "DawamState" not in (await handle(rig).describe()).raw_info.search_attributes.indexed_fields


@pytest.mark.slow
async def test_commands_give_labels_and_list_by_them(rig):
    rig.provider.script, mine, other = echo, f"tenant={rig.session} a='b\\", f"{rig.session}-other"
    await rig.dawam("run", "-s", rig.session, "--label", mine, "--label", "topic=refund", "Hi")
    async with await rig.worker():
        await rig.dawam("send", other, "Hi", "--task-queue", rig.queue, "--label", mine)
        await finds(rig, [other], labels={"tenant": mine.partition("=")[2]}, state="idle")
    listed = await rig.dawam("ls", "--json", "--label", mine)
    assert {json.loads(line)["session"] for line in listed.out.splitlines()} == {rig.session, other}
    listed = await rig.dawam("ls", "--label", mine, "--label", "topic=refund")
    assert [line.split()[0] for line in listed.out.splitlines()] == ["SESSION", rig.session]
    wrong = await rig.dawam("ls", "--label", "tenant=")
    assert (wrong.code, "is not KEY=VALUE" in wrong.err) == (2, True)
