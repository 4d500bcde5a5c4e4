"""Scenes of signals that are wrong, repeated, many or large.

Whether such a signal is recorded at all decides whether its step has a marker. So each is sent on its own, where a
step that changed its mind could not hide behind the items of another signal.
"""

import asyncio
import hashlib
import json

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import EventType
from temporalio.common import RawValue

from dawam import Settings
from support.durable import control, ended, handle, roll_over, run_id, said, signal
from support.provider import Say
from support.rig import until

BAD_DELIVERY = said("same") | {"delivery": "soon"}
UNKNOWN_ACTION = control("unknown", "dance")
LATER_FORMS = [
    said("with-settings") | {"settings": {"max_turns": 5}},
    said("with-overrides") | {"overrides": {"max_turns": 5}},
    said("with-both") | {"settings": {"max_turns": 5}, "overrides": {"tools": []}},
    control("continue-with-settings", "continue") | {"settings": {"max_turns": 5}},
    control("continue-with-overrides", "continue") | {"overrides": {"max_turns": 5}},
    control("settings-in-continue", "continue", settings={"max_turns": 5}),
    control("result", "result", call_id="call00001", text="Done"),
    said("list") | {"payload": [{"type": "text", "text": "Look"}]},
]
"""The first release rejects these, and later ones give them a meaning."""


async def one_by_one(stage, *inputs):
    for one in inputs:
        await stage.signal(one)
        await dealt_with(stage)


async def dealt_with(stage):
    """Wait until a worker has seen every signal. There may be no item to wait for."""

    async def quiet():
        last = (await handle(stage).fetch_history()).events[-1]
        return last.event_type in (
            EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED,
            EventType.EVENT_TYPE_MARKER_RECORDED,
            EventType.EVENT_TYPE_TIMER_CANCELED,
            EventType.EVENT_TYPE_UPSERT_WORKFLOW_SEARCH_ATTRIBUTES,
            EventType.EVENT_TYPE_WORKFLOW_PROPERTIES_MODIFIED,
            EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED,
        )

    await until(quiet)


async def malformed(stage):
    async with await stage.worker():
        await stage.ask("First", input_id="first")
        await one_by_one(stage, said("first"), said("first", "Other text"), BAD_DELIVERY, BAD_DELIVERY)
        await one_by_one(stage, said("field", " "), said("field") | {"payload": 7}, said("field", " "))
        await one_by_one(stage, UNKNOWN_ACTION, UNKNOWN_ACTION, control("unknown", "sing"))
        await one_by_one(stage, said("first") | {"payload": 7}, said("field", "Mended"))
        await one_by_one(stage, "No object", "No object", {"payload": "No id"}, b"No JSON")
        for arguments in ([], [said("one"), said("two")]):
            await signal(stage, *arguments)
            await dealt_with(stage)
        await handle(stage).signal("another-name", said("ignored"))
        await stage.ask("$ echo work")
        await stage.client.stop(stage.session)
        await ended(stage)

        refused = control("refused", "approve", call_id="none")
        for one in (said("first"), BAD_DELIVERY, said("closed", " "), said("closed", " "), "No object", refused):
            await one_by_one(stage, one)
        await stage.ask("After the refused control")
        await stage.client.stop(stage.session)


async def malformed_rollover(stage):
    stage.setenv(DAWAM_ROLLOVER_EVENTS=80)
    async with await stage.worker():
        await stage.ask("First")
        await one_by_one(stage, BAD_DELIVERY, UNKNOWN_ACTION, LATER_FORMS[0])
        await roll_over(stage)
        await one_by_one(stage, BAD_DELIVERY, UNKNOWN_ACTION, LATER_FORMS[0])
        await stage.ask("$ echo work")
        await stage.client.stop(stage.session)


async def repeats(stage):
    """Rejected inputs are sent again, in the same run and in the next, and each time the run then rolls over.

    A replay that wrongly records a repeat can take a later step's marker for its own, and pass. A rollover has no
    marker to take, so here such a replay fails.
    """
    stage.setenv(DAWAM_ROLLOVER_EVENTS=200)
    rejected = [BAD_DELIVERY, UNKNOWN_ACTION, *LATER_FORMS]
    async with await stage.worker():
        await stage.ask("First")
        await stage.control("nudge", "cancel", call_id="none")  # From now on, the nudges of roll_over record nothing.
        await one_by_one(stage, *rejected)
        for _ in range(2):
            await one_by_one(stage, *rejected)
            await roll_over(stage)
        await stage.ask("$ echo work")
        await stage.client.stop(stage.session)


async def later_forms(stage):
    async with await stage.worker():
        await stage.ask("First")
        for one in LATER_FORMS:
            await one_by_one(stage, one, one)
            await stage.ask(f"After {one['id']}")
    await stage.signal(*(one | {"id": f"{one['id']}-together"} for one in LATER_FORMS * 2), said("behind"))
    async with await stage.worker():
        await stage.wait("behind")
        await stage.client.stop(stage.session)
        await ended(stage)
        await one_by_one(stage, LATER_FORMS[0], LATER_FORMS[0] | {"id": "to-closed"})
        await stage.ask("$ echo work")
        await stage.client.stop(stage.session)


async def forgetful(stage):
    """More pending inputs than one step takes, and then more ids than a rollover carries."""
    stage.setenv(DAWAM_ROLLOVER_EVENTS=1000)
    await stage.signal(said("oldest"))
    async with await stage.worker():
        await stage.wait("oldest")
    await stage.signal(*(control(f"c{number % 210}", "cancel", call_id="none") for number in range(505)), said("last"))
    async with await stage.worker():
        await stage.wait("last")
        await stage.client.stop(stage.session)
        await ended(stage)
        await one_by_one(stage, said("oldest"))
        await stage.ask("New")
        await one_by_one(stage, said("oldest"), said("last"), BAD_DELIVERY, BAD_DELIVERY)
        await stage.ask("$ echo work")
        await stage.client.stop(stage.session)


async def large(stage):
    """Inputs that cross by way of the store, and a run that ends because of its size."""
    async with await stage.worker():
        await stage.ask("First")
        text = "word " * 220_000
        for _ in range(2):
            await stage.ask(text, input_id="large")
        events = (await handle(stage).fetch_history()).events
        signals = [event.workflow_execution_signaled_event_attributes.input.payloads for event in events]
        (stored,) = await stage.temporal.data_converter.decode([one for one in signals if one][-1])
        missing = stored | {"id": "missing", "payload": stored["payload"][:-64] + "0" * 64}
        await one_by_one(stage, missing, missing)
        await stage.ask("After")

        before = await run_id(stage)
        while await run_id(stage) == before:
            await handle(stage).signal("input", said("large", "word " * 12_000))
            await asyncio.sleep(0.02)
        await stage.ask("In the next run")
        await stage.client.stop(stage.session)


async def unreadable(stage):
    """What only a sender that is not Dawam's own client can get wrong."""
    inner = said("inner") | {"type": "stored", "payload": f"payloads/{'0' * 32}/{'0' * 64}"}
    async with await stage.worker():
        await stage.signal(said("not-a-number"), settings=raw_json(b'{"max_cost": NaN}'))
        await stage.wait("not-a-number")
        await stage.client.stop(stage.session)
        await ended(stage)
        await stage.ask("Mended", settings=Settings(max_cost=None))
        await one_by_one(stage, raw_json(b"{broken"), raw_json(b"{broken"), inner, inner)

        # Stored inputs that hold another stored input, and a malformed one.
        folder = f"payloads/{next((stage.home / 'store' / 'heads').iterdir()).name}"
        (stage.home / "store" / folder).mkdir(parents=True)
        for one in (inner | {"id": "nested"}, LATER_FORMS[0]):
            data = json.dumps(one).encode()
            key = f"{folder}/{hashlib.sha256(data).hexdigest()}"
            (stage.home / "store" / key).write_bytes(data)
            await one_by_one(stage, *[inner | {"id": one["id"], "payload": key}] * 2)
        await stage.ask("$ echo work")
        await stage.client.stop(stage.session)


def raw_json(data):
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=data))


async def flood(stage):
    """So many signals that the run ends without waiting for its request."""
    stage.setenv(DAWAM_SHUTDOWN_TIMEOUT=0.1)
    async with await stage.worker():
        await stage.stall("Flooded", input_id="flooded")
    for _ in range(8000):
        await handle(stage).signal("noise")
    await stage.signal(said("flooded"))
    stage.replies.append(Say(stall=True))
    before = await run_id(stage)
    async with await stage.worker():
        await until(lambda: _has_left(stage, before))
        stage.replies.clear()
        await stage.ask("In the next run", delivery="interrupt")
        await stage.client.stop(stage.session)


async def _has_left(stage, run):
    return await run_id(stage) != run


SCENES = [unreadable, flood, malformed, malformed_rollover, repeats, later_forms, forgetful, large]
