"""The hosted desk, with a scripted model and a real MCP server:  pytest test_hosted_desk.py

It needs the `mcp` extra.
"""

import asyncio
import json
import socket
from collections import defaultdict
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
import uvicorn
from hosted_desk import Customer, HostedDesk, on_erasure, on_message
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

import dawam
from dawam.testing import ScriptedModel, call, serving

ANN, BOB = (Customer(name="acme", customer=name, refund_limit=100) for name in ("ann", "bob"))
OTHER_ANN = Customer(name="globex", customer="ann", refund_limit=100)
ORDERS = {"Bearer token-of-ann": "Order 7", "Bearer token-of-bob": "Order 8"}
CALLS = {
    "Write to me in French": call("remember", preference="French"),
    "What did I order?": call("mcp__crm__my_orders"),
    "Refund order 7": call("refund", order=7, amount=500),
    "Add these up": call("total_orders", file="orders.csv"),
}


def pretend(request: dawam.Request) -> dawam.Reply:
    """Make the call that the customer asks for, or else repeat what was said last. Each request costs a dollar."""
    called = {one.name for message in request.messages for one in getattr(message, "calls", ())}
    said = "\n".join(message.text for message in request.messages)
    calls = tuple(one for words, one in CALLS.items() if words in said and one.name not in called)
    return dawam.Reply(text=request.messages[-1].text, calls=calls, usage=dawam.Usage(input_tokens=0, output_tokens=1))


@asynccontextmanager
async def services(webhooks: asyncio.Queue):
    """Serve the CRM, which does nothing without a customer's token, and the webhook. Yield their address."""
    crm = MCPServer("crm", log_level="ERROR")

    @crm.tool()
    def my_orders(context: Context) -> str:
        return ORDERS[context.headers["authorization"]]

    @crm.custom_route("/held", methods=["POST"])
    async def held(request):
        webhooks.put_nowait(await request.json())
        return Response()

    async def guarded(scope, receive, send):
        token = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        await (Response(status_code=401) if scope.get("path") == "/mcp" and token not in ORDERS else app)(
            scope, receive, send
        )

    app, server = crm.streamable_http_app(), uvicorn.Server(uvicorn.Config(guarded, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


class Story:
    """Each step tries one feature. They share a server, which takes seconds to start."""

    def __init__(self, client, desk, model, webhooks):
        self.client, self.desk, self.model, self.webhooks = client, desk, model, webhooks
        self.sessions = defaultdict(set)

    async def say(self, who, text, ticket=None):
        ticket = ticket or uuid4().hex
        self.sessions[who.name, who.customer].add(f"{who.name}:{ticket}")
        answer, _ = await on_message(self.client, who, ticket, uuid4().hex, text)
        return answer

    async def card_number_never_reaches_the_model(self):
        refused = await self.say(ANN, "My card is 4111 1111 1111 1111", "t-1")
        assert (refused.state, refused.text) == ("rejected", "Please do not send card numbers.")
        assert (await self.say(ANN, "Sorry", "t-1")).state == "answered"
        assert "4111" not in repr([request.messages for request in self.model.requests])

    async def tenant_pays_with_its_own_key_until_its_budget_is_spent(self):
        assert (await self.say(OTHER_ANN, "Hello", "t-1")).state == "answered"
        refused = await self.say(OTHER_ANN, "Hello again")
        assert (refused.state, refused.text) == ("failed", "This month's budget is spent.")
        assert [request.api_key for request in self.model.requests] == ["key-of-acme", "key-of-globex"]

    async def preference_reaches_that_customers_next_ticket(self):
        await self.say(ANN, "Write to me in French")
        for who in (ANN, BOB):
            await self.say(who, "Hello")
        assert ["French" in request.system for request in self.model.requests[-2:]] == [True, False]

    async def each_customer_reaches_the_crm_as_themselves(self):
        self.desk.tokens = {("acme", "ann"): "token-of-ann", ("acme", "bob"): "token-of-bob"}
        answers = await asyncio.gather(*(self.say(who, "What did I order?") for who in (ANN, BOB)))
        assert [answer.text for answer in answers] == ["Order 7", "Order 8"]

    async def held_refund_calls_the_webhook(self):
        asking = asyncio.create_task(self.say(ANN, "Refund order 7"))
        held = await self.webhooks.get()
        assert (held["tenant"], held["arguments"], self.desk.refunds) == ("acme", {"order": 7, "amount": 500}, {})
        await self.client.approve(held["session"], held["call_id"], by="clerk-3")
        assert "Refunded 500." in (await asking).text

    async def csv_goes_in_and_a_report_comes_out(self):
        orders = dawam.File("status,amount\npaid,5\nlost,2\npaid,4\n".encode("utf-8-sig"), name="orders.csv")
        _, (report,) = await on_message(self.client, ANN, "t-1", "m-1", "Add these up", orders)
        assert (report.name, report.data) == ("report.txt", b"paid: 9\nlost: 2\n")

    async def erasure_takes_one_customer_and_leaves_the_others(self):
        await self.say(ANN, "This ticket has nothing but 4111 1111 1111 1111")
        erasure = await on_erasure(self.client, self.desk, "acme", "ann")
        assert (erasure.is_complete, set(erasure.sessions)) == (True, self.sessions["acme", "ann"])
        assert not self.desk.preferences
        with pytest.raises(dawam.UnknownSessionError):
            await self.client.log("acme:t-1")
        assert await self.client.log("globex:t-1")


def test_hosted_desk(tmp_path):
    async def play():
        model, webhooks, servers = ScriptedModel(otherwise=pretend), asyncio.Queue(), tmp_path / "mcp.json"
        async with services(webhooks) as url:
            servers.write_text(json.dumps({"mcpServers": {"crm": {"url": f"{url}/mcp"}}}))
            desk = HostedDesk(webhook=f"{url}/held")
            desk.keys = {("acme", "scripted"): "key-of-acme", ("globex", "scripted"): "key-of-globex"}
            desk.budgets = {"acme": 100, "globex": 1}
            prices = {"scripted:model": {"input": 0, "output": 1_000_000}}
            async with (
                serving(model, mcp_config=servers, prices=prices, **desk.worker_options()) as client,
                asyncio.timeout(120),
            ):
                story = Story(client, desk, model, webhooks)
                await story.card_number_never_reaches_the_model()
                await story.tenant_pays_with_its_own_key_until_its_budget_is_spent()
                await story.preference_reaches_that_customers_next_ticket()
                await story.each_customer_reaches_the_crm_as_themselves()
                await story.held_refund_calls_the_webhook()
                await story.csv_goes_in_and_a_report_comes_out()
                await story.erasure_takes_one_customer_and_leaves_the_others()

    asyncio.run(play())
