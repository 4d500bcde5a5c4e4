"""What `dawam demo --web` shows: a small shop with a bug, and a scripted model that fixes it.

A script is a list of steps. A step is a pair: the tools whose calls must have ended, and the reply to give then.
"""

import asyncio
import re
from collections.abc import Callable
from typing import Any

from dawam.session.context.messages import AssistantMessage, Reply, Request, ToolMessage, UserMessage
from dawam.testing import ScriptedModel, call
from dawam.tools import Agent, tool

FILES = {
    "shipping.py": '''FREE_FROM = 50.00
FEE = 4.95


def shipping(total):
    """Orders of $50 or more ship free."""
    if total > FREE_FROM:
        return 0
    return FEE
''',
    "orders.csv": "order,customer,total,shipping\n1040,c-17,18.20,4.95\n1041,c-08,72.00,0\n1042,c-31,50.00,4.95\n",
    "audit.sh": """for month in January February March April May June; do
  sleep 2
  echo "$month: invoices match payments"
done
echo "Audit passed"
""",
}

_SEARCH = "Find the orders in orders.csv that came to exactly $50 and paid for shipping."
SHOWN = "free-shipping-bug"
SESSIONS = {
    "weekly-orders": ("finance", "How many orders did we have this week?"),
    "spring-newsletter": ("marketing", "Draft a subject line for the spring newsletter."),
    SHOWN: ("support", "A customer paid shipping on a $50 order. Fix it, and make it right."),
}
"""The team and the first message of each session."""

Results = dict[str, str]
"""The result of each call that has ended, by its tool."""
Step = tuple[set[str], Callable[[Results], list[object]]]


def _report(results: Results) -> list[object]:
    refunded, reply = results["refund"].splitlines()[-1], " ".join(results["AskUser"].split())
    return [
        "### Done\n\n| Step | Outcome |\n| --- | --- |\n"
        f"| Fix | {results['Edit'].splitlines()[0]} |\n| Refund | {refunded} |\n| Note to the customer | {reply} |\n\n"
        "Try **Fork** to go on from here in another session."
    ]


_SCRIPTS: dict[str, list[Step]] = {
    SESSIONS["weekly-orders"][1]: [
        (set(), lambda _: [call("Bash", command="tail -n +2 orders.csv | wc -l")]),
        ({"Bash"}, lambda results: [f"There were **{results['Bash'].split()[0]} orders** this week."]),
    ],
    SESSIONS["spring-newsletter"][1]: [
        (set(), lambda _: [call("AskUser", question="Which product should the subject line lead with?")]),
        ({"AskUser"}, lambda results: [f"How about this?\n\n> Spring is here, and so is {results['AskUser']}"]),
    ],
    SESSIONS[SHOWN][1]: [
        (
            set(),
            lambda _: [
                "I'll start the slow audit and have a subagent find who was affected, while I read the code.",
                call("Bash", command="sh audit.sh"),
                call("Agent", agent="analyst", task=_SEARCH),
                call("Read", path="shipping.py"),
            ],
        ),
        (
            {"Read"},
            lambda _: [
                "Found it: the check uses `>`, so an order of **exactly $50** misses free shipping.",
                call("Edit", path="shipping.py", old="total > FREE_FROM", new="total >= FREE_FROM"),
            ],
        ),
        (
            {"Edit", "Agent"},
            lambda _: [
                "One customer was overcharged. The refund needs your approval.",
                call("refund", order=1042, amount=4.95, reason="Shipping charged on a $50 order"),
                call("AskUser", question="Should I also send the customer an apology?"),
            ],
        ),
        ({"Bash", "refund", "AskUser"}, _report),
    ],
    _SEARCH: [
        (set(), lambda _: [call("Bash", command="sleep 2; grep ',50.00,4.95' orders.csv")]),
        ({"Bash"}, lambda results: [f"Only order **{results['Bash'].split(',')[0]}**, which paid $4.95."]),
    ],
}
_LATE = re.compile(r"\[(?:Result of|Error from) \S+ call (\w+)\]\n(.*)", re.DOTALL)
_PLACEHOLDERS = ("Still running", "No result yet")
_OFF_SCRIPT = "I am a scripted model, and have no line for that. To talk to a real one, run `dawam serve`."
_WAITING = "Still waiting for"
_AWAITED = {"Agent": "the analyst", "AskUser": "your answer", "Bash": "the command", "refund": "the refund"}


def decide(request: Request) -> list[object]:
    """The script's next step, once its calls have ended."""
    replies = [message for message in request.messages if isinstance(message, AssistantMessage)]
    tools = {made.id: made.name for reply in replies for made in reply.calls}
    results: Results = {}
    for message in request.messages:
        if isinstance(message, ToolMessage) and not message.text.startswith(_PLACEHOLDERS):
            results[tools[message.call_id]] = message.text
        elif isinstance(message, UserMessage) and (late := _LATE.fullmatch(message.text)) and late[1] in tools:
            results[tools[late[1]]] = late[2]
    steps = _SCRIPTS.get(request.messages[0].text, [])
    taken = sum(reply.text != _OFF_SCRIPT and not reply.text.startswith(_WAITING) for reply in replies)
    last = request.messages[-1]
    is_typed = bool(replies) and isinstance(last, UserMessage) and not last.text.startswith("[")
    if is_typed or taken >= len(steps):
        return [_OFF_SCRIPT]
    needed, reply = steps[taken]
    if missing := needed - results.keys():
        return [f"{_WAITING} {' and '.join(_AWAITED.get(name, name) for name in sorted(missing))}."]
    return reply(results)


class Model(ScriptedModel):
    """Streams its reply slowly, word by word, as a real model does."""

    def __init__(self) -> None:
        super().__init__(otherwise=decide)

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        reply = await super().complete(request, lambda _: None)
        await asyncio.sleep(0.8)
        for word in re.findall(r"\S+\s*", reply.text):
            on_text(word)
            await asyncio.sleep(0.06)
        return reply


@tool(needs_approval=True)
def refund(order: int, amount: float, reason: str) -> str:
    """Pay money back to a customer. In this demo, no money moves."""
    return f"Refunded ${amount:.2f} on order {order}"


WORKER: dict[str, Any] = {
    "tools": [refund],
    "expose": ["Bash", "Read", "Edit", "Agent", "AskUser", "refund"],
    "agents": [Agent("analyst", description="Looks things up in the shop's data")],
    "prices": {"scripted:model": {"input": 3, "output": 15}},
}
