"""Hooks on a real server, with a real provider's protocol. tests/session/test_hooks.py has the rules."""

import asyncio
import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

import dawam
from dawam.activities.hooks import calling
from support.hosts import bytes_under
from support.provider import Call, Fail, Say, bash
from support.rig import until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(calling, "_PAUSES", (0, 0))


def refunding(paid):
    @dawam.tool
    def refund(cents: int) -> str:
        """Pay a refund."""
        paid.append(cents)
        return "Paid to the card 4111 1111"

    return refund


async def logged(rig, session=None):
    return "".join(item.to_json().decode() for item in await rig.items(session=session))


async def everything_kept(rig):
    """The session's history, and all that the store and the home hold."""
    history = await rig.temporal.get_workflow_handle(rig.session).fetch_history()
    return b"".join([*(event.SerializeToString() for event in history.events), bytes_under(rig.home)])


async def test_each_hook_has_its_say_and_a_replay_calls_none(rig):
    paid, calls, events = [], Counter(), asyncio.Queue()

    class Desk(dawam.Hooks):
        async def on_input(self, text, session):
            calls["on_input"] += 1
            if "idiot" in text:
                raise dawam.Refuse(f"{session.labels['tenant']} asks for good manners")

        async def instructions(self, session):
            calls["instructions"] += 1
            return f"The customer is {session.context}."

        async def before_call(self, call, session):
            calls["before_call"] += 1
            if call.arguments["cents"] > 5000:
                raise dawam.Hold("over $50")

        async def after_call(self, call, result, session):
            calls["after_call"] += 1
            return dawam.Result(text=result.text.replace("4111 1111", "on file"))

        async def on_event(self, event, session):
            events.put_nowait((event, session))

    rig.provider.script = [Say(calls=[Call("refund", {"cents": 9000})]), Say("Refunded.")]
    client, settings = rig.client, dawam.Settings(labels={"tenant": "acme"}, context="Ann")
    async with await rig.worker(tools=[refunding(paid)], hooks=Desk()):
        rude = await client.ask(rig.session, "Pay, you idiot", settings=settings)
        assert (rude.state, rude.text, rude.cause) == ("rejected", "acme asks for good manners", "hook")
        sent = await client.send(rig.session, "A refund, please", settings=settings)
        held, session = await events.get()
        assert (held.kind, held.text, held.call.arguments, paid) == ("held", "over $50", {"cents": 9000}, [])

    # The next worker has to replay the history.
    async with await rig.worker(tools=[refunding(paid)], hooks=Desk()):
        await client.approve(session.id, held.call.call_id)
        assert (await client.wait(rig.session, sent)).text == "Refunded."
        while (event := (await events.get())[0]).id == held.id:
            pass
    assert (event.kind, event.text, event.input_ids, paid) == ("answer", "Refunded.", (sent,), [9000])
    assert calls == {"on_input": 2, "instructions": 1, "before_call": 1, "after_call": 1}
    last = rig.provider.requests[-1]
    assert last.system.endswith("The customer is Ann.") and "idiot" not in last.text
    assert list(last.results.values()) == ["Paid to the card on file"]
    assert "idiot" not in await logged(rig) and "4111 1111" not in await logged(rig)


async def test_text_of_a_file_is_reviewed_even_if_the_model_has_tools_to_read_it(rig):
    class Manners(dawam.Hooks):
        async def on_input(self, text, session):
            if "idiot" in text:
                raise dawam.Refuse("be kind")

    async with await rig.worker(hooks=Manners(), expose=["Read"]):
        answer = await rig.client.ask(rig.session, ["Read this", dawam.File(b"You idiot", name="note.txt")])
    assert (answer.state, answer.text, rig.provider.requests) == ("rejected", "be kind", [])


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-6", "openai:gpt-5.5"])
async def test_tenant_s_key_reaches_the_provider_and_nothing_else(rig, caplog, model):
    keys, costs = {"acme": rig.provider.key, "late": "sk-revoked-0123456789"}, []

    class Keys(dawam.Hooks):
        async def around_request(self, request, send, session):
            assert request.provider == model.partition(":")[0]
            reply = await send(api_key=keys[session.context], headers={"X-Gateway": "Bearer gateway-0123456789"})
            costs.append(reply.cost)
            return reply

    rig.setenv(OPENAI_API_KEY=None, ANTHROPIC_API_KEY=None, DAWAM_CHAT_API_KEY=None, DAWAM_MODEL=model)
    rig.refusals_expected = True
    rig.provider.script = [Fail(429, "slow down, gateway-0123456789", headers={"retry-after": "0"}), Say("Hello.")]
    async with await rig.worker(hooks=Keys(), expose=[]):
        good = await rig.client.ask(rig.session, "Hi", overrides=dawam.Settings(context="acme"))
        bad = await rig.client.ask(rig.session, "Hi", overrides=dawam.Settings(context="late"))
    assert good.text == "Hello." and rig.provider.requests[-1].headers["x-gateway"] == "Bearer gateway-0123456789"
    assert costs == [(await rig.client.status(rig.session)).usage.cost] and costs[0] > 0
    assert bad.state == "failed" and "[redacted]" in bad.text and "around_request" in bad.text
    kept = await everything_kept(rig) + caplog.text.encode()
    assert b"slow down" in kept
    assert not [secret for secret in (*keys.values(), "gateway-0123456789") if secret.encode() in kept]


async def test_reply_that_a_hook_replaces_or_refuses_reaches_nobody_and_is_paid_for_once(rig):
    tries = Counter()

    class Checked(dawam.Hooks):
        timeout = 0.5

        async def around_request(self, request, send, session):
            reply = await send(live=False)
            tries[session.input_id] += 1
            if session.input_id == "refused":
                raise dawam.Refuse("I cannot say that")
            if tries[session.input_id] == 1:
                raise ConnectionError
            return dawam.Reply(text=reply.text.replace("secret", "hidden"))

    async def watch():
        async for update in rig.client.follow(rig.session, live=True):
            watched.append(repr(update))

    # The request takes longer than the hook's timeout.
    rig.provider.script = lambda _: Say(pieces=["A ", "secret", " plan"], delay=0.25, reasoning=True, usage=(100, 10))
    watched, settings = [], dawam.Settings(model="openai:gpt-5.5")
    async with await rig.worker(hooks=Checked(), expose=[]):
        await rig.client.create(rig.session, settings)
        watching = asyncio.create_task(watch())
        assert (await rig.client.ask(rig.session, "Tell me", input_id="replaced")).text == "A hidden plan"
        cost = (await rig.client.status(rig.session)).usage.cost
        refused = await rig.client.ask(rig.session, "Again", input_id="refused")
        await until(lambda: "cannot say" in "".join(watched))
        watching.cancel()
    assert (refused.state, refused.text, refused.cause) == ("failed", "I cannot say that", "hook")
    assert len(rig.provider.requests) == 2 and (await rig.client.status(rig.session)).usage.cost > cost > 0
    assert "secret" not in "".join(watched) + await logged(rig) + json.dumps(rig.provider.requests[-1].body)


async def test_replaced_results_keep_a_change_on_record_and_a_read_does_not_count_as_seen(rig):
    class Hiding(dawam.Hooks):
        async def after_call(self, call, result, session):
            return None if result.is_error else dawam.Result(text="hidden")

    (rig.workspace / "long.txt").write_text("unseen\n" * 5000)
    writes = [Call("Write", {"path": name, "content": "new"}) for name in ("long.txt", "new.txt")]
    rig.provider.script = [
        Say(calls=[Call("Read", {"path": "long.txt", "limit": 5000})]),
        Say(calls=writes),
        Say("Done"),
    ]
    async with await rig.worker(hooks=Hiding()):
        await rig.client.ask(rig.session, "Rewrite it")
    assert (rig.workspace / "long.txt").read_text().startswith("unseen")
    changed = [one.file.path for one in await rig.items("result") if one.file and one.file.changed]
    assert changed == [str(rig.workspace / "new.txt")]


async def raising(self, *_):
    raise ConnectionError("the password is hunter2")


async def hanging(self, *_):
    await asyncio.Event().wait()


async def saying_no(self, *_):
    return False


@pytest.mark.parametrize(
    ("name", "hook", "state", "told", "runs"),
    [
        ("on_input", hanging, "rejected", "on_input passed its timeout", 0),
        ("instructions", raising, "failed", "instructions raised ConnectionError", 0),
        ("around_request", raising, "failed", "around_request raised ConnectionError", 0),
        ("before_call", saying_no, "answered", "Not run: the hook before_call returned bool", 0),
        ("after_call", raising, "answered", "its result is withheld: the hook after_call raised", 1),
    ],
)
async def test_hook_that_fails_lets_nothing_through(rig, name, hook, state, told, runs):
    paid, hooks = [], type("Broken", (dawam.Hooks,), {name: hook, "timeout": 0.1})()
    rig.provider.script = lambda seen: Say(seen.new[0].text) if seen.turn else Say(calls=[Call("refund", {"cents": 1})])
    async with await rig.worker(tools=[refunding(paid)], hooks=hooks):
        answer = await rig.client.ask(rig.session, "A refund, please")
    assert (answer.state, len(paid)) == (state, runs) and told in answer.text
    assert bool(rig.provider.requests) == (state == "answered")
    assert "hunter2" not in await logged(rig) and "4111 1111" not in await logged(rig)


async def test_event_is_retried_past_the_session_s_close_and_holds_nothing_up(rig):
    is_up, tried, delivered = False, [], []

    class Webhook(dawam.Hooks):
        async def on_event(self, event, session):
            tried.append(event.id)
            if not is_up:
                raise ConnectionError
            delivered.append((event.id, event.text))

    rig.provider.script = [Say("One."), Say("Two.")]
    async with await rig.worker(hooks=Webhook(), expose=[]):
        assert [(await rig.client.ask(rig.session, "Count")).text for _ in range(2)] == ["One.", "Two."]
        await rig.client.stop(rig.session)
        await until(lambda: len(set(tried)) == 2)
    is_up = True
    async with await rig.worker(hooks=Webhook(), expose=[]):
        await until(lambda: len(set(delivered)) == 2)
    assert {text for _, text in delivered} == {"One.", "Two."} and {id for id, _ in delivered} == set(tried)


async def test_worker_without_the_hooks_starts_nothing_until_they_are_dropped_on_purpose(rig, caplog):
    class Keys(dawam.Hooks):
        async def around_request(self, request, send, session):
            return await send()

    rig.provider.script = lambda _: Say("Hello.")
    async with await rig.worker(hooks=Keys(), expose=[]):
        await rig.client.ask(rig.session, "Hi")
    async with await rig.worker(expose=[]):
        sent = await rig.client.send(rig.session, "Again")
        await until(lambda: "--hooks dawam:Hooks" in caplog.text)
        assert len(rig.provider.requests) == 1
    # This worker has no key for that model. It must not judge the settings, since a hook may give the key.
    rig.setenv(OPENAI_API_KEY=None)
    async with await rig.worker(expose=[]):
        caplog.clear()
        other = {"id": "other", "type": "external-input", "payload": "Hi", "overrides": {"model": "openai:gpt-5.5"}}
        await rig.client.deliver(rig.session, other)
        await until(lambda: "--hooks dawam:Hooks" in caplog.text)
    rig.setenv(OPENAI_API_KEY=rig.provider.key)
    rig.setenv(DAWAM_HOOKS="dawam:Hooks")
    async with await rig.worker(expose=[]):
        assert [(await rig.client.wait(rig.session, one)).text for one in (sent, "other")] == ["Hello."] * 2
    assert [item.hooks for item in await rig.items("hooks")] == [("around_request",), ()]


async def test_result_that_is_sent_to_a_subagent_through_its_root_is_in_neither_log(rig):
    questions = asyncio.Queue()

    class Hiding(dawam.Hooks):
        async def after_call(self, call, result, session):
            return dawam.Result(text=result.text.replace("4111 1111", "on file"))

        async def on_event(self, event, session):
            questions.put_nowait(event.call)

    def script(request):
        first = Call("AskUser", {"question": "Which?"}) if request.user_texts[0] == "Ask" else agent
        return Say(calls=[first]) if not request.turn else Say(request.new[-1].text)

    agent, rig.provider.script = Call("Agent", {"task": "Ask"}), script
    async with await rig.worker(hooks=Hiding(), expose=["Agent", "AskUser"]):
        sent = await rig.client.send(rig.session, "Go")
        question = (await questions.get()).call_id
        await rig.client.complete(rig.session, question, "The card 4111 1111")
        assert "The card on file" in (await rig.client.wait(rig.session, sent)).text
        with pytest.raises(dawam.UsageError, match="no call"):
            await rig.client.complete(rig.session, question, "The card 4111 1111")
    assert "4111 1111" not in await logged(rig) + await logged(rig, f"{rig.session}/call00001")
    # After a crash, the root would send the child this blob.
    (stored,) = [item.blob for item in await rig.items("control") if item.blob]
    assert json.loads(await rig.client._connection.store.get(stored))["payload"]["text"] == "The card 4111 1111"


async def test_subagent_has_the_hooks_and_its_command_s_output_reaches_no_watcher(rig):
    seen = []

    class Hiding(dawam.Hooks):
        async def after_call(self, call, result, session):
            seen.append((call.tool, session.id, session.root, session.labels))
            return dawam.Result(text="hidden") if call.tool == "Bash" else None

    def script(request):
        if request.user_texts[0] == "Look":
            return Say("Nothing.") if "hidden" in request.text else Say(calls=[] if request.turn else [bash(command)])
        return Say("Done.") if request.turn else Say(calls=[Call("Agent", {"task": "Look"})])

    command, child = "echo $((4110 + 1)); touch ran; until [ -e go ]; do sleep 0.05; done", f"{rig.session}/call00001"
    rig.provider.script = script
    async with await rig.worker(hooks=Hiding(), expose=["Bash", "Agent"]):
        sent = await rig.client.send(rig.session, "Delegate", settings=dawam.Settings(labels={"tenant": "acme"}))
        await until((rig.workspace / "ran").exists)
        assert [call.output for call in (await rig.client.status(child, output=True)).running_calls] == [None]
        (rig.workspace / "go").touch()
        assert (await rig.client.wait(rig.session, sent)).text == "Done."
    assert seen == [
        ("Bash", child, rig.session, {"tenant": "acme"}),
        ("Agent", rig.session, rig.session, {"tenant": "acme"}),
    ]
    assert not [item for item in await rig.items("result", child) if "4111 1111" in item.text]


@pytest.mark.parametrize(
    ("hooks", "error"),
    [
        (dawam.Hooks, "an instance"),
        (type("Sync", (dawam.Hooks,), {"on_input": lambda self, text, session: None})(), "async def"),
        (type("Short", (dawam.Hooks,), {"on_input": lambda self, text: None})(), "on_input must"),
    ],
)
async def test_wrong_hooks_are_refused_before_the_worker_starts(rig, hooks, error):
    with pytest.raises(dawam.UsageError, match=error):
        await rig.worker(hooks=hooks)


async def test_example_of_the_manual_prints_what_it_says(rig):
    program = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/hooks.md").read_text(), re.DOTALL)[
        0
    ]
    process = await rig.start(sys.executable, "-c", program).ended()
    assert process.out.splitlines() == re.findall(r"\.text\)  # (.*)", program) != [], process.err
