"""The steps for adding a built-in tool stay true."""

import asyncio
import re
import textwrap
from pathlib import Path

import pydantic

from dawam.activities.operations.base import ToolContext
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.tools import builtin as executors
from dawam.activities.tools.files import access
from dawam.session.calls import operations
from dawam.translators.base import ModelTranslator
from dawam.translators.tools import builtin

ROOT = Path(builtin.__file__).parents[2]
STEPS = " ".join(builtin.__doc__.split())


def example_in(module):
    lines = [line for line in module.__doc__.splitlines() if line.startswith("    ")]
    return textwrap.dedent("\n".join(lines))


async def test_example_tool_works(bench):
    names = vars(access) | vars(operations) | {"asyncio": asyncio, "BaseModel": pydantic.BaseModel}
    names |= {one.__name__: one for one in (ModelTranslator, Sandboxes, ToolContext)}
    exec(example_in(builtin) + "\n" + example_in(executors), names)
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
