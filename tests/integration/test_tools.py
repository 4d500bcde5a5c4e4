"""A host's own tools and the built-in ones, through a session."""

import asyncio
import json
import sys
import threading
from functools import partial, wraps
from pathlib import Path
from typing import Annotated

import pytest
from PIL import Image
from pydantic import BaseModel, Field, PositiveInt, RootModel

import support
from dawam import ModelTranslator, Outcome, Result, Settings, Tool, ToolContext, UsageError, Work, tool
from support.hosts import calling, results, run_calls, run_id, start_worker
from support.provider import Call, bash
from support.rig import until


class Lookup(BaseModel):
    """Look up one invoice."""

    number: PositiveInt


async def test_typed_functions_become_tools_and_only_those_are_exposed(rig):
    contexts = []

    @tool
    def add(a: int, b: Annotated[int, Field(description="The other")] = 1) -> int:
        """Add two numbers."""
        return a + b

    @tool(name="invoice")
    async def lookup(call: Lookup, context: ToolContext):
        contexts.append(context)
        return {"number": call.number, "paid": None}

    @tool
    def broken():
        raise LookupError("no such row")

    async with await rig.worker(tools=[add, lookup, broken]):
        summed, found, invalid, failed, unknown = await run_calls(
            rig,
            *(Call("add", {"a": 2}), Call("invoice", {"number": 7}), Call("invoice", {"number": -1})),
            *(Call("broken"), bash("touch ran")),
            settings=Settings(context={"tenant": "t-42"}),
        )
    assert (summed.text, json.loads(found.text)) == ("3", {"number": 7, "paid": None})
    assert invalid.is_error and "number" in invalid.text
    assert (failed.is_error, failed.text) == (True, "LookupError")
    assert "Unknown tool 'Bash'" in unknown.text
    (context,) = contexts
    (operation,) = (await rig.items("call"))[1].operations
    assert context == ToolContext(operation.id, rig.session, rig.workspace, {"tenant": "t-42"})
    sent = json.dumps(rig.provider.requests[-1].body)
    assert all(text in sent for text in ("Add two numbers.", "The other", "Look up one invoice."))
    assert "t-42" not in sent


@pytest.mark.slow
async def test_functions_as_people_write_them(rig):
    def logged(function):
        return wraps(function)(lambda **arguments: function(**arguments))

    @tool
    @logged
    async def decorated(word: str):
        return word

    @tool
    def optional(context: ToolContext | None = None):
        return context.context

    @tool
    def reserved(schema: str, model_config: str, _id: int, copy: bool = False):
        return [schema, model_config, _id, copy]

    @tool
    def binary():
        return b"\xff\x00"

    class Node(BaseModel):
        children: list["Node"] = []

    @tool
    def count(node: Node):
        return len(node.children)

    def greet(connection, name: str):
        """Greet someone."""
        return f"{connection}: {name}"

    bound = tool(partial(greet, "db"), name="greet")
    forged = {"operation_id": "x", "session": "x", "workspace": "/", "context": "other tenant"}
    async with await rig.worker(tools=[decorated, optional, reserved, binary, count, bound]):
        *good, forgery, raw = await run_calls(
            rig,
            *(Call("decorated", {"word": "ran"}), Call("optional"), Call("greet", {"name": "Acme"})),
            *(Call("reserved", {"schema": "a", "model_config": "b", "_id": 1}), Call("count", {"children": [{}]})),
            *(Call("optional", {"context": forged}), Call("binary")),
            settings=Settings(context="tenant"),
        )
    assert [result.text for result in good] == ["ran", "tenant", "db: Acme", '["a", "b", 1, false]', "1"]
    assert forgery.is_error and "Invalid arguments" in forgery.text
    assert raw.text.startswith("It ran, but")
    assert bound.translator.definition.description == "Greet someone."


@pytest.mark.slow
async def test_exception_is_logged_with_its_traceback_and_a_result_is_taken_as_one(rig, caplog):
    @tool
    def connect():
        raise RuntimeError("connect failed postgres://desk:hunter2@db")

    @tool
    def report(is_error: bool):
        return Result(text="x", is_error=is_error)

    async with await rig.worker(tools=[connect, report]):
        calls = Call("connect"), Call("report", {"is_error": True}), Call("report", {"is_error": False})
        raised, failed, fine = await run_calls(rig, *calls)
    assert raised.text == "RuntimeError" and "connect failed postgres://desk:[redacted]@db" in caplog.text
    assert [(result.text, bool(result.is_error)) for result in (failed, fine)] == [("x", True), ("x", False)]
    assert "Traceback" in caplog.text and "in connect" in caplog.text and "hunter2" not in caplog.text


def untyped(a): ...
def unresolved(a: "Missing"): ...  # noqa: F821
def opaque(a: threading.Thread): ...
def listed(a: RootModel[list[int]]): ...
def nested(a: list[ToolContext]): ...
async def streaming():
    yield


@pytest.mark.parametrize("function", [untyped, unresolved, opaque, listed, nested, streaming])
def test_function_that_cannot_be_a_tool_is_refused_by_name(function):
    with pytest.raises(UsageError, match=f"tool {function.__name__}: "):
        tool(function)


async def test_wrong_worker_arguments_name_their_cause(rig):
    one, other = (tool(lambda: 1, name=name) for name in ("one", "other"))
    clash = Tool(other.translator, tool(lambda: 2, name="one").executors)
    for arguments, cause in [
        ({"tools": [untyped]}, "@tool"),
        ({"tools": [one, clash]}, "two executors"),
        ({"expose": ["Bsh"]}, "no tool 'Bsh'"),
        ({"role": "session"}, "a role is"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await rig.worker(**arguments)


@pytest.mark.slow
async def test_running_function_is_neither_lost_nor_repeated_by_rollovers(rig):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    starts, release = [], asyncio.Event()

    @tool
    async def slow():
        starts.append(await run_id(rig))
        await release.wait()
        return "finished"

    rig.provider.script = calling(Call("slow"))
    async with await rig.worker(tools=[slow]):
        sent = await rig.client.send(rig.session, "Go")
        runs = set(await until(lambda: starts))
        while len(runs) < 3:
            await rig.client.configure(rig.session, Settings(max_turns=9))
            runs.add(await run_id(rig))
        release.set()
        await rig.client.wait(rig.session, sent)
    assert len(starts) == 1
    assert [result.text for result in await results(rig)] == ["finished"]


KILLABLE = """
import time
from dawam import ToolContext, tool

def work(name, context):
    with (context.workspace / name).open("a") as file:
        print(context.operation_id, file=file)
    while not (context.workspace / "go").exists():
        time.sleep(0.02)
    return "finished"

@tool
def once(context: ToolContext):
    return work("once", context)

@tool(retry_safe=True)
def again(context: ToolContext):
    return work("again", context)

TOOLS = [once, again]
"""


@pytest.mark.slow
async def test_after_a_kill_only_a_retry_safe_function_runs_again(rig, monkeypatch):
    (rig.workspace / "killable.py").write_text(KILLABLE)
    once, again = rig.workspace / "once", rig.workspace / "again"
    rig.provider.script = calling(Call("once"), Call("again"))
    worker = await start_worker(rig, "--tools", "killable:TOOLS")
    sent = await rig.client.send(rig.session, "Go")
    await until(lambda: all(file.exists() and file.read_text() for file in (once, again)))
    worker.kill()
    (rig.workspace / "go").touch()
    monkeypatch.syspath_prepend(rig.workspace)
    rig.setenv(DAWAM_TOOLS="killable:TOOLS")
    async with await rig.worker():
        await rig.client.wait(rig.session, sent)
    lost, repeated = await results(rig)
    assert "Outcome unknown" in lost.text and len(once.read_text().split()) == 1
    first, second = again.read_text().split()
    assert repeated.text == "finished" and first == second


async def test_reference_that_names_no_tool_is_refused(rig, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for reference, cause in [("nowhere:TOOLS", "No module named 'nowhere'"), ("json:loads", "is not a tool")]:
        rig.setenv(DAWAM_TOOLS=reference)
        with pytest.raises(UsageError, match=cause):
            await rig.worker()


async def test_faulty_translator_fails_its_call_and_not_the_session(rig):
    class Fault(BaseModel):
        kind: str

    class Faulty(ModelTranslator[Fault]):
        name = "Faulty"
        arguments = Fault

        def plan(self, call):
            if call.kind == "raise":
                raise RuntimeError("bad plan")
            if call.kind == "write":
                (rig.workspace / "written").write_text("x")
            return [Work(type="echo", version=2 if call.kind == "version" else 1, input=call.kind)]

        def format(self, outcomes):
            return 1 / 0 if outcomes[0].output == "format" else super().format(outcomes)

    class Echo:
        type, versions = "echo", (1,)

        async def run(self, operation, context):
            return Outcome(output=operation.input)

    calls = [Call("Faulty", {"kind": kind}) for kind in ("raise", "write", "version", "format", "none")]
    async with await rig.worker(tools=[Tool(Faulty(), [Echo()])]):
        *faults, fine = await run_calls(rig, *calls)
    for result, cause in zip(faults, ["RuntimeError", "Not run", "has version 2", "The call ran"], strict=True):
        assert result.is_error and cause in result.text
    assert (fine.is_error, fine.text) == (None, "none")
    assert not (rig.workspace / "written").exists()


@pytest.mark.slow
async def test_images_skills_instructions_and_mcp_reach_the_model(rig):
    Image.effect_noise((2400, 500), 90).save(rig.workspace / "noise.png", compress_level=0)
    (rig.workspace / "AGENTS.md").write_text("Use tabs.")
    for name, content in {"deploy": b"---\ndescription: Use when: shipping\n---\nRun make.", "bad": b"\0\xff"}.items():
        (folder := rig.workspace / ".agents" / "skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_bytes(content)
    server = {"command": sys.executable, "args": [str(Path(next(iter(support.__path__)), "mcp_server.py"))]}
    (rig.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"test": server}}))
    rig.setenv(DAWAM_MCP_CONFIG=rig.folder / "mcp.json")
    async with await rig.worker():
        rig.provider.script = calling()
        await rig.client.ask(rig.session, "Hi")
        (configured,) = await rig.items("settings")
        alias = {tool.route[1]: tool.name for tool in configured.configuration.tools if tool.route}
        image, skill, failed, large = await run_calls(
            rig,
            *(Call("ViewImage", {"path": "noise.png"}), Call("SkillUse", {"name": "deploy"})),
            *(Call(alias["count"], {"fail": True}), Call(alias["text"], {"size": 3_000_000})),
        )
        seen = rig.provider.requests[-1]
        (counted,) = await run_calls(rig, Call(alias["count"]))
    assert "Use tabs." in seen.system and "deploy: Use when: shipping" in seen.system
    assert "Run make." not in seen.system
    assert [warning for warning in configured.warnings if "bad/SKILL.md" in warning] == list(configured.warnings)
    assert "Count before you wait." in seen.system
    assert "2400" in image.text and sum(message.images for message in seen.messages) == 1
    assert "Run make." in skill.text and "skills/deploy" in skill.text
    assert failed.is_error and "failed at 1" in failed.text and counted.text == "2"
    assert not large.is_error and "xxxx" in seen.text
