"""The support desk of `desk.py`, with what it takes to host it for other companies. `test_hosted_desk.py` tries it.

Each tenant pays the provider with its own key, and each customer reaches the tenant's CRM with their own token.
docs/guides/backend.md explains the parts. To serve it, pass `HostedDesk(url).worker_options()` to `dawam.Worker`, and
set DAWAM_MCP_CONFIG to a file that lists the server `crm`. Your web application calls `on_message` in place of
`on_ticket`.
"""

import csv
import re
from collections import Counter, defaultdict
from datetime import UTC, datetime

import httpx
from desk import Desk, Tenant

import dawam

CARD_NUMBER = re.compile(r"\b(?:\d[ -]?){15}\d\b")


class Customer(Tenant):
    """A session's context: the tenant, and which of its customers the session is with."""

    customer: str


def customer_of(session: dawam.SessionInfo) -> tuple[str, str]:
    return session.labels["tenant"], session.labels["customer"]


class HostedDesk(Desk, dawam.Hooks):
    """These dicts take the place of a database and a vault."""

    def __init__(self, webhook: str) -> None:
        super().__init__()
        self.webhook = webhook
        self.keys: dict[tuple[str, str], str] = {}
        self.budgets: dict[str, float] = {}
        self.spent: dict[tuple[str, str], float] = defaultdict(float)
        self.preferences: dict[tuple[str, str], list[str]] = defaultdict(list)
        self.tokens: dict[tuple[str, str], str] = {}

    async def on_input(self, text: str, session: dawam.SessionInfo) -> None:
        if CARD_NUMBER.search(text):
            raise dawam.Refuse("Please do not send card numbers.")

    async def around_request(self, request: dawam.Request, send: dawam.Send, session: dawam.SessionInfo) -> dawam.Reply:
        tenant, month = session.labels["tenant"], f"{datetime.now(UTC):%Y-%m}"
        if self.spent[tenant, month] >= self.budgets[tenant]:
            raise dawam.Refuse("This month's budget is spent.")
        reply = await send(api_key=self.keys[tenant, request.provider])
        self.spent[tenant, month] += reply.cost  # This raises for a model with no price, which no budget could limit.
        return reply

    async def remember(self, preference: str, call: dawam.ToolContext[Customer]) -> str:
        """Keep something that the customer prefers, for all their later tickets."""
        self.preferences[call.context.name, call.context.customer].append(preference)
        return "Remembered."

    async def instructions(self, session: dawam.SessionInfo) -> str | None:
        known = self.preferences.get(customer_of(session))
        return f"The customer has told us that they prefer: {known}" if known else None

    async def mcp_headers(self, server: str, session: dawam.SessionInfo) -> dict[str, str] | None:
        if server != "crm":
            return None
        if not (token := self.tokens.get(customer_of(session))):
            raise dawam.Refuse("The customer has not signed in.")
        return {"Authorization": f"Bearer {token}"}

    async def on_event(self, event: dawam.Event, session: dawam.SessionInfo) -> None:
        if event.kind == "held":
            body = {
                "id": event.id,
                "tenant": session.labels["tenant"],
                "session": session.id,
                **event.call.model_dump(),
            }
            async with httpx.AsyncClient() as http:
                (await http.post(self.webhook, json=body)).raise_for_status()

    def worker_options(self) -> dict:
        options = super().worker_options()
        return options | {"tools": [*options["tools"], dawam.tool(self.remember), total_orders], "hooks": self}


@dawam.tool
def total_orders(file: str, call: dawam.ToolContext) -> dawam.File:
    """Add up the column `amount` of an uploaded CSV file by `status`, and give the customer the report."""
    totals = Counter()
    with call.uploads[file].open(encoding="utf-8-sig", newline="") as lines:
        for row in csv.DictReader(lines):
            totals[row["status"]] += int(row["amount"])
    return dawam.File("".join(f"{status}: {total}\n" for status, total in totals.items()).encode(), name="report.txt")


async def on_message(
    client: dawam.Client, who: Customer, ticket: str, message_id: str, text: str, *files: dawam.File
) -> tuple[dawam.Answer, list[dawam.File]]:
    session = f"{who.name}:{ticket}"
    settings = dawam.Settings(context=who, labels={"tenant": who.name, "customer": who.customer}, fairness_key=who.name)
    answer = await client.ask(session, [text, *files], input_id=message_id, settings=settings)
    return answer, [await client.file(session, file) for file in answer.files]


async def on_erasure(client: dawam.Client, desk: HostedDesk, tenant: str, customer: str) -> dawam.Erasure:
    erasure = await client.erase(labels={"tenant": tenant, "customer": customer})
    for table in (desk.preferences, desk.tokens):  # Dawam cannot reach what you keep yourself.
        table.pop((tenant, customer), None)
    return erasure
