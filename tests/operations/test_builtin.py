"""The steps for adding a built-in tool stay true."""

import asyncio
import re
import textwrap
from pathlib import Path

import pydantic
import pytest

from dawam.activities.credentials import Credentials
from dawam.activities.operations.base import ToolContext
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.tools import builtin as executors
from dawam.activities.tools.files import access
from dawam.session.calls import operations
from dawam.translators.base import ModelTranslator
from dawam.translators.registry import Registry
from dawam.translators.tools import builtin

ROOT = Path(builtin.__file__).parents[2]
STEPS = " ".join(builtin.__doc__.split())


def example_in(module, indent):
    lines = [line for line in module.__doc__.splitlines() if line.startswith(" " * indent)]
    return textwrap.dedent("\n".join(lines))


async def test_example_tool_works(bench):
    names = vars(access) | vars(operations) | {"asyncio": asyncio, "BaseModel": pydantic.BaseModel}
    names |= {one.__name__: one for one in (ModelTranslator, Sandboxes, ToolContext)}
    exec(example_in(builtin, 7) + "\n" + example_in(executors, 4), names)
    translator, executor = names["CountLinesTranslator"](), names["CountLinesExecutor"](bench.sandboxes())
    (bench.workspace / "a").write_text("one\ntwo\n")
    (work,) = translator.translate({"path": "a"})
    outcome = await bench.manager(executor).watch(bench.assign(**work.model_dump()))
    assert translator.format([outcome]).text == "2"


def test_every_path_in_the_steps_exists():
    paths = re.findall(r"`(\w+/[\w./]*)`", STEPS)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_every_name_in_the_steps_is_in_the_file_that_they_give():
    places = re.findall(r"`(\w+)` in `(\w+/[\w./]+)`", STEPS)
    assert places and [(name, path) for name, path in places if name not in (ROOT / path).read_text()] == []


def test_every_executor_is_listed_with_its_tool(bench):
    listed = executors.builtin_executors(None, Credentials((), ()), bench.sandboxes())
    assert {executor.type for executor in listed} == builtin.TOOL_OF_TYPE.keys()


@pytest.mark.parametrize(
    "tool",
    [
        one
        for one in (*builtin.DEFAULT_TOOLS, *builtin.OPT_IN_TOOLS)
        if "path" in one.definition.parameters["properties"]
    ],
    ids=lambda tool: tool.definition.name,
)
def test_no_tool_with_a_path_is_a_way_round_the_rules(tool):
    name = tool.definition.name
    arguments = dict.fromkeys(tool.definition.parameters["required"], "a") | {"path": ".env"}
    work = tool.translate({key: "b" if key.startswith("new") else value for key, value in arguments.items()})

    def verdict(*denied):
        return Registry([tool], dict.fromkeys(denied, "deny")).policy(name, work, "/w", {})

    assert verdict() == "allow"
    assert verdict("Read(.env)", "Edit(.env)") == "deny"
    # ViewImage can show only images, so a worker with no Bash may still offer it.
    assert verdict("Bash") == ("allow" if name == "ViewImage" else "deny")
