"""The spans of a worker in an application that has set its own tracer provider."""

import asyncio
import json
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from temporalio.contrib.opentelemetry import TracingInterceptor

from dawam import Settings, ToolError, Worker, tool
from dawam.activities.credentials import Credentials
from dawam.activities.spans import Spans
from dawam.activities.tools.builtin import builtin_executors
from dawam.session.calls.operations import Assignment, Operation, Outcome
from dawam.translators.tools.builtin import Toolbox
from support.hosts import calling, gated, run_id
from support.provider import Call, Fail, Say, bash
from support.rig import until


@pytest.fixture
def spans(monkeypatch):
    """Gives the spans that have ended, of those whose name begins so."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # `set_tracer_provider` cannot be undone.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda name="": [span for span in exporter.get_finished_spans() if span.name.startswith(name)]


@tool
def plain(word: str):
    with trace.get_tracer("app").start_as_current_span("in plain"):
        return f"{word} result"


@tool
async def awaited():
    with trace.get_tracer("app").start_as_current_span("in awaited"):
        await asyncio.sleep(0)
    raise ToolError("private error")


async def work(rig):
    """A refusal, then three calls of which one fails, then an answer."""
    calls = [Call("plain", {"word": "private"}), Call("awaited"), bash("echo private")]
    usage = {"input_tokens": 100, "output_tokens": 7, "cache_read_tokens": 60, "cache_write_tokens": 30}
    replies = [Fail(503, "private outage", headers={"retry-after-ms": "1"}), Say("private", calls, usage=usage)]
    rig.provider.script = lambda _: replies.pop(0) if replies else Say("Done")
    settings = Settings(model="anthropic:scripted", system_prompt="private prompt", context={"tenant": "private"})
    async with await rig.worker(tools=[plain, awaited], expose=["plain", "awaited", "Bash"]):
        answer = await rig.client.ask(rig.session, f"private input {rig.provider.key}", settings=settings)
    assert answer.text == "Done"


@pytest.mark.slow
async def test_requests_and_calls_get_spans_that_hold_no_content(rig, spans):
    await work(rig)
    refused, called, *_, last = spans("chat scripted")
    assert (refused.attributes["error.type"], refused.status.is_ok) == ("transient", False)
    assert called.kind == trace.SpanKind.CLIENT and called.status.is_ok
    assert dict(called.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": rig.session,
        "session.id": rig.session,
        "dawam.turn": 1,
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "scripted",
        "gen_ai.response.model": "scripted-dated",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_write.input_tokens": 30,
    }
    assert last.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    for name, call_id, error in [("plain", "call00001", None), ("awaited", "call00002", "failed")]:
        (call,), (inner,) = spans(f"execute_tool {name}"), spans(f"in {name}")
        assert inner.parent.span_id == call.context.span_id
        keys = "gen_ai.tool.name", "gen_ai.tool.call.id", "gen_ai.conversation.id", "error.type"
        assert [call.attributes.get(key) for key in keys] == [name, call_id, rig.session, error]
    (command,) = spans("execute_tool Bash")
    assert command.attributes["dawam.operation.id"] == (await rig.items("call"))[2].operations[0].id
    assert "private" not in "".join(span.to_json() for span in spans())


@pytest.mark.slow
async def test_application_that_asks_gets_content_without_credentials(rig, spans):
    rig.setenv(OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="SPAN_ONLY")
    await work(rig)
    refused, called, *_, last = spans("chat")
    assert "private outage" in refused.status.description
    assert "private prompt" in json.loads(called.attributes["gen_ai.system_instructions"])[0]["content"]
    asked, _, result, *_ = json.loads(last.attributes["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "private input [redacted]"}]}
    assert (result["role"], result["parts"][0]["id"]) == ("tool", "call00001")
    (reply,) = json.loads(called.attributes["gen_ai.output.messages"])
    assert [part.get("name") for part in reply["parts"]] == [None, "plain", "awaited", "Bash"]
    (call,), (failed,) = spans("execute_tool plain"), spans("execute_tool awaited")
    assert json.loads(call.attributes["gen_ai.tool.call.arguments"]) == {"word": "private"}
    assert json.loads(call.attributes["gen_ai.tool.call.result"]) == "private result"
    assert failed.status.description == "private error"
    assert rig.provider.key not in "".join(span.to_json() for span in spans())


async def test_every_built_in_operation_goes_by_the_name_of_its_tool(spans):
    executors = builtin_executors(None, Credentials(), None)
    for executor in executors:
        assignment = Assignment(operation=Operation(id="o", type=executor.type), session="s", workspace="/")
        await Spans(Credentials()).execute_tool(assignment, lambda: asyncio.sleep(0, Outcome()))
    names = {span.attributes["gen_ai.tool.name"] for span in spans()}
    assert len(names) == len(executors) and names <= Toolbox([]).known.keys()


async def test_call_to_an_mcp_server_goes_by_the_name_that_the_model_used(spans):
    call = {"server": "docs", "tool": "search", "arguments": {}}
    assignment = Assignment(operation=Operation(id="o", type="mcp", input=call), session="s", workspace="/")
    await Spans(Credentials()).execute_tool(assignment, lambda: asyncio.sleep(0, Outcome(state="lost")))
    assert [(span.name, span.attributes["error.type"]) for span in spans()] == [
        ("execute_tool mcp__docs__search", "lost")
    ]


@pytest.mark.slow
async def test_childs_spans_are_beside_its_parents(rig, spans):
    def script(seen):
        call = Call("Agent", {"task": "Below"}) if seen.user_texts[0] == "Go" else Call("plain", {"word": "a"})
        return Say("Done") if seen.turn else Say(calls=[call])

    rig.provider.script = script
    traced = await rig.connect(interceptors=[TracingInterceptor()])
    async with Worker(traced, workspace=rig.workspace, tools=[plain], expose=["plain", "Agent"]):
        await traced.ask(rig.session, "Go")
    ours = spans(("chat", "execute_tool"))
    assert {span.attributes["gen_ai.conversation.id"] for span in ours} == {rig.session, f"{rig.session}/call00001"}
    assert {span.attributes["session.id"] for span in ours} == {rig.session}
    assert len({span.context.trace_id for span in ours}) == 1


@pytest.mark.slow
async def test_call_has_one_span_across_a_rollover(rig, spans):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    rig.provider.script = calling(gated("a"))
    async with await rig.worker():
        asking = asyncio.create_task(rig.client.ask(rig.session, "Go"))
        await until((rig.workspace / "a.ran").exists)
        first = await run_id(rig)

        async def has_rolled_over():
            await rig.client.send(rig.session, "More")
            return await run_id(rig) != first

        await until(has_rolled_over)
        (rig.workspace / "a.go").touch()
        await asking
    assert [span.status.is_ok for span in spans("execute_tool")] == [True]


_APP = """
import asyncio, sys
import dawam

async def main():
    client = await dawam.Client.connect(task_queue=sys.argv[1])
    async with dawam.Worker(client):
        print((await client.ask(sys.argv[2], "Go")).text, "opentelemetry" in sys.modules)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_application_without_tracing_never_imports_opentelemetry(rig):
    rig.provider.script = calling(bash("true"))
    app = await rig.start(sys.executable, "-P", "-c", _APP, rig.queue, rig.session).ended()
    assert app.out == "Done False\n", app.err
