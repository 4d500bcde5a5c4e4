"""What a class accepts is accepted as an answer, and what a tool returns reaches the model as data."""

import enum
import itertools
import json
import re
import sqlite3
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace
from typing import Any

import pytest
from pydantic import BaseModel, Field, field_validator

from dawam import Agent, tool
from dawam.activities.tools.function.return_values import MOST_ITEMS, UnusableResultError, as_json
from dawam.session.turns.output_schema import check_answer, schema_problem
from support.hosts import run_calls
from support.provider import Call, Say


class Order(BaseModel, populate_by_name=True, str_strip_whitespace=True):
    price: float = Field(multiple_of=0.01)
    count: int
    code: str = Field(pattern=re.compile("^[a-z]+$", re.IGNORECASE), max_length=3)
    name: str = Field(pattern=r"^\p{L}+$", alias="fullName")
    tags: set[str]

    @field_validator("tags", mode="before")
    @classmethod
    def _split(cls, tags):
        return tags.split()


ORDER = {"price": 19.99, "count": "7", "code": " ABC ", "name": "Zoë", "tags": "a b"}
WRONG = json.dumps(ORDER | {"price": 19.995})


@pytest.mark.slow
async def test_answer_that_the_class_accepts_is_accepted_and_no_other(rig):
    rig.provider.script = [Say(WRONG), Say(json.dumps(ORDER))]
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Order", output=Order)
    assert answer.output == Order(**ORDER)
    assert "multiple of 0.01" in rig.provider.requests[1].new[-1].text


@pytest.mark.slow
async def test_agents_answer_that_its_class_accepts_is_accepted_and_no_other(rig):
    replies = [Say(WRONG), Say(json.dumps(ORDER))]

    def script(seen):
        if "JSON Schema" in json.dumps(seen.body["messages"][0]):
            return replies.pop(0)
        is_first = seen.new[-1].text == "Go"
        return Say(calls=[Call("Agent", {"agent": "clerk", "task": "Order"})]) if is_first else Say("Done")

    rig.provider.script = script
    async with await rig.worker(agents=[Agent("clerk", description="Orders", output=Order)]):
        await rig.client.ask(rig.session, "Go")
    (result,) = await rig.items("result")
    assert json.dumps(ORDER, ensure_ascii=False) in result.text and not result.is_error


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, "19.99", "19.995"),
        ({"multipleOf": 1e-8}, "0.00000029", "1e-9"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#"}, "multipleOf": 0.1},
            "[0.3]",
            "[0.35]",
        ),
        ({"pattern": r"^(?<name>\p{Lu})\p{L}+$"}, '"Zoë"', '"zoë"'),
        ({"pattern": r"(?i)^(?P<x>a)(?P=x)(?!b)"}, '"AA"', '"aab"'),
        ({"patternProperties": {r"^\p{L}$": {"type": "integer"}}}, '{"é": 1, "2": ""}', '{"é": ""}'),
        ({"patternProperties": {r"^\p{L}$": {}}, "additionalProperties": False}, '{"é": 1}', '{"2": 1}'),
    ],
)
def test_plain_schema_means_what_its_writer_meant(schema, good, bad):
    assert schema_problem(schema) is None
    assert check_answer(good, schema)[1] is None
    assert "cannot be applied" not in check_answer(bad, schema)[1]


def test_pattern_that_nothing_reads_is_refused():
    assert "$.pattern" in schema_problem({"pattern": "("})


@dataclass
class Box:
    content: Any


class Model(BaseModel):
    content: Any


class Opaque:
    def __init__(self):
        self.password = "hunter2"


class OnlyRepr:
    def __repr__(self):
        return "OnlyRepr(...)"

    __str__ = __repr__


class Money:
    def __str__(self):
        return "$5"


def rows(query):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute(query)


PLACES = [
    (lambda value: value, lambda data: data),
    (lambda value: {"a": [(value,)]}, lambda data: data["a"][0][0]),
    (lambda value: Box(Model(content=[value])), lambda data: data["content"]["content"][0]),
    (lambda value: (SimpleNamespace(a=value) for _ in "1"), lambda data: data[0]["a"]),
]


@pytest.mark.parametrize(("put", "get"), PLACES)
def test_value_at_any_depth_is_its_data_or_an_error_that_says_that_the_tool_ran(put, get):
    for value, data in [
        (rows("select 1 as id, 'Ann' as name").fetchall(), [{"id": 1, "name": "Ann"}]),
        (rows("select 1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
        (Decimal("19.90"), "19.90"),
        ("é".encode(), "é"),
        ({1}, [1]),
        ([deque([1]), range(2), {"a": 1}.values()], [[1], [0, 1], [1]]),
        (MappingProxyType({1: 2}), {"1": 2}),
        (Money(), "$5"),
    ]:
        assert get(as_json(put(value))) == data
    colour = enum.Enum("Colour", {"RED": Opaque()}).RED
    for value in Opaque(), OnlyRepr(), {Opaque(): 1}, colour, b"\xff", len, Box, (1 / 0 for _ in "1"):
        with pytest.raises(UnusableResultError, match=r"^It ran, but"):
            as_json(put(value))


def test_nothing_is_dropped_in_silence():
    assert as_json({1: float("nan"), "1": float("inf")}) == [[1, "NaN"], ["1", "Infinity"]]
    assert as_json(itertools.count())[MOST_ITEMS - 1 :] == [MOST_ITEMS - 1, "[further items were left out]"]


async def test_model_gets_a_cursors_rows_and_hears_that_a_tool_ran_whatever_the_hook_says(rig):
    tools = [tool(lambda: rows("select 7 as id"), name="query"), tool(lambda: {"a": [Opaque()]}, name="pay")]
    async with await rig.worker(tools=tools, on_tool_error=lambda error, call: "Sorry."):
        found, paid = await run_calls(rig, Call("query"), Call("pay"))
    assert found.text == '[{"id": 7}]'
    assert paid.is_error and paid.text.startswith("It ran, but") and "Opaque" in paid.text and "0x" not in paid.text
