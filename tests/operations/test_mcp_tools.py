import re
import socket
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dawam.activities.mcp.definitions import alias, define_tools
from dawam.session.context.messages import ToolDefinition
from dawam.session.context.prompt import system_prompt
from dawam.session.settings.configuration import WorkspaceInfo
from dawam.session.settings.fields import Settings
from dawam.translators.base import InvalidCallError
from dawam.translators.tools.mcp import McpTranslator

STRING = {"type": "string"}
BACKTRACKS, ALMOST = "^(a+)+$", "a" * 60 + "!"
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)} | {"d50": {}}


def define(schema):
    return define_tools("s", [{"name": "t", "inputSchema": schema}])


def translator(schema):
    return McpTranslator(ToolDefinition(name="t", description="", parameters=schema, route=("server", "tool")))


@pytest.mark.slow
@given(st.sets(st.tuples(*[st.text("a_-.é\n", max_size=4) | st.text(min_size=20, max_size=80)] * 2), max_size=30))
def test_aliases_are_valid_and_distinct(routes):
    aliases = {alias(*route) for route in routes}
    assert len(aliases) == len(routes)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in aliases)


def test_alias_cannot_be_taken_by_another_tool_or_server():
    assert alias("s", "a.b") != alias("s", alias("s", "a.b").removeprefix("mcp__s__"))
    assert len({alias("a", "_b__c"), alias("a_", "b__c"), alias("a___b", "c")}) == 3
    assert alias("my_server", "n" * 99).startswith("mcp__my_server__")


def test_union_becomes_one_object_that_allows_each_choice():
    choices = [
        {"properties": {"kind": {"const": kind}, kind: STRING}, "required": ["kind", kind]} for kind in ("id", "url")
    ]
    (definition,), warnings = define({"oneOf": [choices[0], {"$ref": "#/$defs/url"}], "$defs": {"url": choices[1]}})

    assert warnings == []
    assert definition.parameters == {
        "type": "object",
        "properties": {"kind": {"anyOf": [{"const": "id"}, {"const": "url"}]}, "id": STRING, "url": STRING},
        "required": ["kind"],
        "description": "Give (kind, id) or (kind, url).",
        "$defs": {"url": choices[1]},
    }


@pytest.mark.parametrize(
    ("written", "adapted"),
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"items": [STRING], "additionalItems": False}, {"prefixItems": [STRING], "items": False}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"pattern": r"\p{L}+", "description": None}, {"pattern": r"\p{L}+"}),
        ({"description": "a\0b"}, {"description": "a\ufffdb"}),
    ],
)
def test_older_and_looser_schemas_are_brought_up_to_date(written, adapted):
    (definition,), _ = define({"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"a": written}})
    assert definition.parameters == {"type": "object", "properties": {"a": adapted}}


@pytest.mark.parametrize(
    "schema",
    [
        "text",
        STRING,
        {"$ref": "#"},
        {"$ref": "#/$defs/d0", "$defs": DOUBLING},
        {"properties": {"a": {"type": "text"}}},
        {"properties": {"a": {"$ref": "#/$defs/absent"}}},
        {"properties": {"a": {"$ref": "other.json"}}},
        {"properties": {"a b": STRING}, "required": ["a b"]},
        {"properties": {"a": {"maximum": float("inf")}}},
        {"description": "x" * 200_000},
    ],
)
def test_schema_that_a_provider_would_refuse_leaves_its_tool_out(schema):
    definitions, (warning,) = define(schema)
    assert definitions == []
    assert warning.startswith("MCP server 's': tool 't' is left out: ")


def test_optional_argument_with_a_refused_name_is_dropped_with_a_warning():
    (definition,), (warning,) = define({"properties": {"$filter": STRING, "top": STRING}})
    assert list(definition.parameters["properties"]) == ["top"]
    assert "$filter" in warning


def test_valid_call_becomes_work_that_runs_at_most_once():
    (work,) = translator({"properties": {"a": STRING}}).translate({"a": "x", "b": None})
    assert (work.type, work.retry_safe) == ("mcp", False)
    assert work.input == {"server": "server", "tool": "tool", "arguments": {"a": "x", "b": None}}


def test_invalid_call_names_each_wrong_field_briefly():
    schema = {"properties": {"rows": {"items": {"type": "integer"}}}, "required": ["path"]}
    with pytest.raises(InvalidCallError, match=r"^rows\[1\]: 'x+… is not of type 'integer'; 'path' is a required"):
        translator(schema).translate({"rows": [1, "x" * 100_000]})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": BACKTRACKS}, ALMOST),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "pattern": BACKTRACKS}, ALMOST),
        ({"patternProperties": {BACKTRACKS: {}}, "additionalProperties": False}, {ALMOST: 1}),
        ({"patternProperties": {BACKTRACKS: {}}, "unevaluatedProperties": False}, {ALMOST: 1}),
        ({"propertyNames": {"pattern": BACKTRACKS}}, {ALMOST: 1}),
        ({"$ref": "#/$defs/d0"}, 1),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 2}, 1),
        ({"uniqueItems": True}, [{"n": n} for n in range(20_000)]),
        ({"anyOf": [False] * 900 + [True]}, "x" * 2_000_000),
        ({"allOf": [{"items": {}}] * 400}, [0] * 3000),
        ({"items": {"enum": list(range(10_000))}}, [9999] * 5000),
    ],
    ids=range(11),
)
def test_costly_check_is_left_to_the_server(schema, value):
    translator({}).translate({})  # The first one imports the library.
    start = time.thread_time()
    assert translator({"properties": {"a": schema}, "$defs": DOUBLING}).translate({"a": value})
    assert time.thread_time() - start < 0.5


@pytest.mark.parametrize("schema", [{"oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]}, {"not": {"pattern": "^b"}}])
def test_unchecked_keyword_never_refuses_a_valid_call(schema):
    assert translator({"properties": {"a": schema}}).translate({"a": "a"})


def test_references_and_unions_of_an_ordinary_schema_are_checked():
    row = {"properties": {"n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}, "additionalProperties": False}
    schema = {"properties": {"rows": {"items": {"$ref": "#/$defs/row"}}}, "$defs": {"row": row}}
    with pytest.raises(InvalidCallError, match=r"rows\[20\].n: 'x' is not .*rows\[21\]: Additional"):
        translator(schema).translate({"rows": [{"n": 1}] * 20 + [{"n": "x"}, {"m": 1}]})


def test_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        assert translator({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}).translate({})
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow
def test_first_translation_of_a_process_does_no_io_but_imports():
    code = """
from dawam.session.context.messages import ToolDefinition
from dawam.translators.tools.mcp import McpTranslator
from dawam.translators.purity import no_io
with no_io():
    definition = ToolDefinition(name="t", description="", parameters={"required": ["a"]}, route=("s", "t"))
    print(McpTranslator(definition).translate({"a": 1})[0].type)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "mcp\n"


def test_prompt_has_the_instructions_of_just_the_servers_whose_tools_it_offers():
    workspace_info = WorkspaceInfo(
        host="h", workspace="/w", server_instructions={"server": "Search first.", "hidden": "Never mind."}
    )
    prompt = system_prompt(Settings(), workspace_info, [translator({}).definition])
    assert ("Search first." in prompt, "Never mind." in prompt) == (True, False)
