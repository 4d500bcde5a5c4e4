"""The demo's model. It is a script, served on loopback as a Chat Completions server, that decides from its results."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

BUILD = "echo x >> builds.txt; sleep 8; echo built $(wc -l < builds.txt) time"


def decide(messages: list[dict[str, Any]]) -> tuple[str, list[str]]:
    """The next reply's text and commands."""
    told = "\n".join(str(message["content"]) for message in messages if message["role"] in ("tool", "user"))
    listed, counted = re.search(r"\S+\.md", told), re.search(r"(\d+) (\S+\.md)", told)
    built = re.search(r"built +(\d+) time", told)
    turn = sum(message["role"] == "assistant" for message in messages)
    if not turn:
        return "I will start the build, and look around while it runs.", [BUILD, "ls *.md"]
    if listed and not any("wc -w" in json.dumps(message.get("tool_calls")) for message in messages):
        return f"The notes are in {listed[0]}.", [f"wc -w {listed[0]}"]
    if built and counted:
        return f"The build ran {built[1]} time, and {counted[2]} has {counted[1]} words.", []
    return "Nothing more to do until a command ends.", []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        text, commands = decide(json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"])
        calls = [
            {"index": n, "id": f"c{n}", "function": {"name": "Bash", "arguments": json.dumps({"command": command})}}
            for n, command in enumerate(commands)
        ]
        choice = {"index": 0, "delta": {"content": text, "tool_calls": calls}, "finish_reason": "stop"}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def scripted_model() -> Iterator[str]:
    """Serve it, and give its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
