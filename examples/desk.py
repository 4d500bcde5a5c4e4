"""A support desk for many tenants. `test_desk.py` takes a ticket through it, with no key.

To serve it, with DAWAM_MODEL and its key set:  python desk.py
Your web application then calls the three `on_` functions, from any process. `hosted_desk.py` adds hooks and files.
"""

import asyncio
from datetime import timedelta

from pydantic import BaseModel, Field

import dawam


class Tenant(BaseModel):
    name: str = Field(pattern=r"^[\w-]+$")  # It has no colon, so two tenants cannot share a session's id.
    refund_limit: int


class Resolution(BaseModel):
    summary: str
    refunded: int = Field(ge=0)


class Desk:
    """Holds what the tools need. These two dicts take the place of a database pool and a carrier's API."""

    def __init__(self) -> None:
        self.refunds: dict[str, tuple[str, int, int]] = {}
        self.traces: dict[tuple[str, int], tuple[str, str]] = {}

    async def refund(self, order: int, amount: int, call: dawam.ToolContext[Tenant]) -> str:
        """Pay back part or all of an order."""
        if amount <= 0:
            raise dawam.ToolError("The amount must be above zero.")
        # Otherwise the model could get round the limit, and the approver, with several small refunds.
        if any(paid[:2] == (call.context.name, order) for paid in self.refunds.values()):
            raise dawam.ToolError("This order has had its refund.")
        self.refunds[call.operation_id] = call.context.name, order, amount
        return f"Refunded {amount}."

    async def trace_parcel(self, order: int, call: dawam.ToolContext[Tenant]) -> dawam.Deferred:
        """Ask the carrier what became of an order's parcel."""
        self.traces[call.context.name, order] = call.session, call.call_id
        return dawam.Deferred(timeout=timedelta(days=2), waits_for="the carrier's answer")

    def worker_options(self) -> dict:
        refund = dawam.tool(self.refund, needs_approval=lambda amount, call: amount > call.context.refund_limit)
        shipping = dawam.Agent("shipping", description="Finds lost parcels", tools=["trace_parcel"])
        return {"tools": [refund, dawam.tool(self.trace_parcel, timeout=30)], "agents": [shipping]}


async def on_ticket(client: dawam.Client, tenant: Tenant, ticket: str, text: str, screenshot: bytes) -> Resolution:
    """This may take days. If it is cut off, call it again: the input's id makes that harmless."""
    answer = await client.ask(
        f"{tenant.name}:{ticket}",
        [text, dawam.Image(screenshot, name="screenshot")],
        input_id=ticket,
        settings=dawam.Settings(context=tenant, labels={"tenant": tenant.name}),
        output=Resolution,
    )
    if answer.output is None:
        raise RuntimeError(f"{answer.state}: {answer.text}")
    return answer.output


async def on_webhook(client: dawam.Client, desk: Desk, event_id: str, tenant: str, order: int, text: str) -> None:
    await client.complete(*desk.traces[tenant, order], text, input_id=event_id)


async def on_review(client: dawam.Client, tenant: str, approver: str, most: int) -> None:
    """Approve each of a tenant's held refunds, for no more than `most`."""
    async for summary in client.find(labels={"tenant": tenant}, held=True):
        for call in (await client.status(summary.session)).pending_approvals:
            lowered = {"amount": min(int(call.arguments["amount"]), most)}
            once = f"review-{call.call_id}"  # Of two approvers at once, the first decides.
            await client.approve(summary.session, call.call_id, arguments=lowered, by=approver, input_id=once)


async def main() -> None:
    await dawam.Worker(await dawam.Client.connect(), **Desk().worker_options()).run()


if __name__ == "__main__":
    asyncio.run(main())
