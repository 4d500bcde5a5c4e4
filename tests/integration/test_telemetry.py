"""A worker's metrics, traces and logs."""

import json
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.hosts import run_calls, start_worker
from support.provider import Call, Fail, Say, bash

_TRACED_TOOL = """
import dawam
from opentelemetry import trace

@dawam.tool
def look():
    with trace.get_tracer("app").start_as_current_span("query"):
        return "found"
"""


@pytest.fixture
def collector():
    """An OTLP collector on loopback: its address, and the spans that it has been sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for one in export.resource_spans for scope in one.scope_spans for span in scope.spans)
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.slow
async def test_worker_serves_metrics_sends_traces_and_logs_json(rig, collector):
    endpoint, spans = collector
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"DAWAM_METRICS_ADDRESS": address, "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
    (rig.workspace / "traced.py").write_text(_TRACED_TOOL)
    tools = {"DAWAM_TOOLS": "traced:look", "DAWAM_EXPOSE": "look,Bash"}
    worker = await start_worker(rig, env=environment | tools | {"DAWAM_ROLLOVER_EVENTS": 30})
    await run_calls(rig, bash("true"), Call("look"))
    rig.provider.script = [Fail(503, f"no room for {rig.provider.key}", headers={"retry-after-ms": "1"}), Say("Done")]
    assert (await rig.client.ask(rig.session, "Again")).text == "Done"
    async with httpx.AsyncClient(trust_env=False) as http:
        metrics = (await http.get(f"http://{address}/metrics")).text.splitlines()
    worker.signal(signal.SIGTERM)
    await worker.ended()
    print(worker.err)  # pytest shows it if a check below fails.
    assert worker.code == 0

    assert any(line.startswith("temporal_activity_execution_latency") and '"Ask"' in line for line in metrics)
    by_name, by_id = {span.name: span for span in spans}, {span.span_id: span for span in spans}
    assert by_id[by_name["RunActivity:Operate"].parent_span_id].name == "StartActivity:Operate"
    exported = b"".join(span.SerializeToString() for span in spans)
    assert b"no room for" not in exported and rig.provider.key.encode() not in exported
    chats = [span for span in spans if span.name == "chat scripted"]
    assert {by_id[span.parent_span_id].name for span in chats} == {"RunActivity:Ask"}
    (refused,) = [span for span in chats if span.status.code == span.status.STATUS_CODE_ERROR]
    assert by_id[refused.parent_span_id].status.code == refused.status.code
    assert {one.key: one.value.string_value for one in refused.attributes}["error.type"] == "transient"
    assert by_id[by_name["execute_tool Bash"].parent_span_id].name == "RunActivity:Operate"
    assert by_name["query"].parent_span_id == by_name["execute_tool look"].span_id
    records = [json.loads(line) for line in worker.err.splitlines()]
    assert all({"timestamp", "level", "event"} <= record.keys() for record in records)
    (retry,) = [record for record in records if record["level"] != "info"]
    assert "no room for" in retry["error"] and "exception" not in retry
    assert retry["temporal_activity"]["workflow_id"] == rig.session
    assert [record["event"] for record in records if record is not retry] == ["serving", "handing over", "stopped"]


@pytest.mark.slow
async def test_metrics_address_in_use_is_refused(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = await rig.dawam("worker", env={"DAWAM_METRICS_ADDRESS": f"127.0.0.1:{taken.getsockname()[1]}"})
    assert worker.code == 2 and "DAWAM_METRICS_ADDRESS" in worker.err
