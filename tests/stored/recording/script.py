"""The scripted model of the scenes, and of the tests that go on with them. An input tells it which tools to call."""

import json
from dataclasses import replace

from support.durable import echo
from support.provider import Call, Say


def call(tool, **arguments):
    """A line of an input that has the model make this call."""
    return f"@{tool} {json.dumps(arguments)}"


def agent(task, **arguments):
    return call("Agent", task=task, **arguments)


def obey(seen):
    """Make the calls that the last input names, and otherwise echo."""
    # A stored session goes on at a later date, which the model is told.
    seen = replace(seen, messages=[one for one in seen.messages if "\nToday is " not in one.text])
    last = seen.new[-1]
    if seen.tools and last.role == "user" and last.text.startswith("@"):
        return Say(calls=[Call(*line[1:].split(" ", 1)) for line in last.text.splitlines()])
    return echo(seen)
