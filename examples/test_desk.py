"""Two tenants at the desk, with a scripted model:  pytest test_desk.py"""

import asyncio
import io

import PIL.Image
from desk import Desk, Resolution, Tenant, on_review, on_ticket, on_webhook

import dawam
from dawam.testing import ScriptedModel, call, serving


def test_lost_parcel_is_refunded_as_far_as_the_approver_allows():
    desk, screenshot = Desk(), io.BytesIO()
    PIL.Image.new("RGB", (64, 48), "red").save(screenshot, "PNG")
    model = ScriptedModel(
        *[call("Agent", agent="shipping", task="Find the parcel of order 7"), call("trace_parcel", order=7)] * 2,
        lambda request: f"The carrier says: {request.messages[-1].text}",
        call("refund", order=7, amount="500"),
        call("refund", order=7, amount=100),
        lambda request: Resolution(summary="Lost in transit", refunded=int(request.messages[-3].text[-4:-1])),
    )

    async def play():
        async with serving(model, **desk.worker_options()) as client, asyncio.timeout(60):
            tickets = []
            for name in ("acme", "globex"):
                ticket = on_ticket(
                    client, Tenant(name=name, refund_limit=100), "t-1", "Order 7?", screenshot.getvalue()
                )
                tickets.append(asyncio.create_task(ticket))
                while len(desk.traces) < len(tickets):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            await on_webhook(client, desk, "event-1", "acme", 7, "lost")
            while not tickets[0].done():
                await on_review(client, "globex", "u-2", most=999)
                await asyncio.gather(*(on_review(client, "acme", approver, most=120) for approver in ("u-1", "u-3")))
                await asyncio.sleep(0.05)
            assert tickets[1].cancel()  # The other tenant still waits for its own order 7.
            return tickets[0].result()

    assert asyncio.run(play()).refunded == 120
    assert list(desk.refunds.values()) == [("acme", 7, 120)]
    assert model.requests[0].messages[0].images
    assert [tool.name for tool in model.requests[1].tools] == ["trace_parcel"]
    assert model.requests[5].messages[-1].text == "The carrier says: lost"


def test_recorded_ticket_shows_what_the_desk_would_do_with_it_today(tmp_path):
    """The export would be a file beside your tests, from `dawam export`. Here an earlier desk pays twice for it."""

    def refund(order: int, amount: int) -> str:
        return f"Refunded {amount}."

    async def record():
        model = ScriptedModel(*[call("refund", order=7, amount=60)] * 2, "Refunded twice.")
        async with serving(model, tools=[dawam.tool(refund)]) as client:
            await client.ask("t-2", "Order 7?", settings=dawam.Settings(context=Tenant(name="acme", refund_limit=100)))
            await client.export("t-2", tmp_path / "paid-twice.dawam.zip")

    async def replay():
        model = ScriptedModel.from_export(tmp_path / "paid-twice.dawam.zip", run_tools=True)
        async with serving(model, **Desk().worker_options()) as client:
            return await model.play(client)

    asyncio.run(record())
    assert [one.after for one in asyncio.run(replay()).differences] == ["This order has had its refund."]
