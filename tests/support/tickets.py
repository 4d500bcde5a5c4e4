"""Sessions to look for: a few for each of two tenants, whose names begin alike."""

import json

import dawam

from .obedient import obedient
from .provider import Fail, Say
from .rig import until

PRICES = json.dumps({"chat:scripted": {"input": 3, "output": 15}})
TICKETS = {
    "revived": ("t1", "say Where is <b>my</b> parcel?"),
    "dear": ("t10", "think about the accounts"),
    "broken": ("t1", "break on the invoice"),
    "newest": ("t10", "say " + "请帮我" * 30),
}
"""The tenant and the prompt of each, oldest first."""


def clerk(seen):
    """Also obeys `think`, which costs much, and `break`, which fails."""
    match seen.new[-1].text.split()[0]:
        case "think":
            return Say("Hm. " * 5000)
        case "break":
            return Fail(401, "the key has expired")
    return obedient(seen)


async def open_tickets(rig):
    """Needs a worker that has PRICES. Each id is the rig's session, a dash and the name. `revived` is active last."""
    rig.provider.script = clerk
    for name, (tenant, prompt) in TICKETS.items():
        settings = dawam.Settings(labels={"test": rig.session, "tenant": tenant})
        await rig.client.wait(
            session := f"{rig.session}-{name}", await rig.client.send(session, prompt, settings=settings)
        )
    await rig.client.ask(f"{rig.session}-revived", "say Still waiting")

    async def are_listed():
        turns = [one.usage.turns async for one in rig.client.find(labels={"test": rig.session}, state="idle")]
        return turns == [1, 1, 1, 2]

    await until(are_listed)
