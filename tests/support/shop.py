"""Tools, hooks and a model for the tests of backtests. Commands load the tools as `support.shop:NAME`."""

import json

import dawam

from .provider import Call, Say

PAID = []
PRICES = {"chat:scripted": {"input": 1000, "output": 1000}, "chat:other": {"input": 2000, "output": 2000}}
"""A token of the first costs $0.001."""


def pay(order: int, amount: int) -> str:
    """Pay money back."""
    PAID.append((order, amount))
    return f"paid {amount}"


def pay_cents(order: int, cents: int = 0) -> str:
    """Pay money back."""
    raise AssertionError("a backtest ran a tool")


@dawam.tool
def lookup(order: int) -> str:
    """Find an order."""
    return f"order {order} is late"


refund = dawam.tool(pay, name="refund")
TOOLS = [lookup, refund]
RENAMED = [lookup, dawam.tool(pay_cents, name="refund")]


def clerk(seen):
    """Makes the calls that the input lists as JSON, and otherwise repeats what is new. `SHOUT` in the prompt counts."""
    last = seen.new[-1]
    if last.role == "user" and last.text.startswith("[["):
        return Say(calls=[Call(*one) for one in json.loads(last.text)], usage=(100, 10))
    text = f"Heard: {last.text}"
    return Say(text.upper() if "SHOUT" in seen.system else text, usage=(100, 10))


def calls(*made):
    return json.dumps(made)


def refunding(order=7, amount=50):
    return calls(("refund", {"order": order, "amount": amount}))
