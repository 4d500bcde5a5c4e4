"""A Chat Completions server with no think time, cheap enough to stay out of what is measured.

The prompt is the script: for `bench:SESSION:N:TOOL` the model calls TOOL N times, each after the last result, and
then says "done". It searches the request's bytes and never parses them. `GET /arrivals/SESSION` gives
`[step, monotonic seconds]` for each request that moved the work on.
"""

import asyncio
import json
import re
import time
from collections import defaultdict

SCRIPT = re.compile(rb"bench:([\w-]+):(\d+):(\w+)")
STEP = re.compile(rb"step-(\d+)")
RECORD = re.compile(rb"[a-z ]{4000}")
STREAMING = re.compile(rb'"stream": ?true')
arrivals = defaultdict(list)


def decide(body, now):
    if b"Summarize it now" in body[-500:]:
        return {"content": "Records were looked up."}
    script = SCRIPT.match(body, body.rfind(b"bench:"))
    last = STEP.match(body, body.rfind(b"step-", script.end())) if b"step-" in body[script.end() :] else None
    # A model that went on without its result would flatter an asynchronous harness.
    if last and body.find(b"Still running", last.end()) > 0 > body.find(b"[Result of", last.end()):
        return {"content": "waiting"}
    if last and not RECORD.search(body, last.end()):
        return {"content": "the record did not arrive"}
    step = int(last[1]) + 1 if last else 0
    arrivals[script[1].decode()].append([step, now])
    if step >= int(script[2]):
        return {"content": "done"}
    tool = script[3].decode()
    arguments = {"command": f"cat record # step-{step}"} if tool == "Bash" else {"key": f"step-{step}"}
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {
        "content": None,
        "tool_calls": [{"index": 0, "id": f"call_{step}", "type": "function", "function": function}],
    }


def respond(body, now):
    message = {"role": "assistant", **decide(body, now)}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 8, "total_tokens": len(body) // 4 + 8}
    reply = {"id": f"reply-{now}", "created": int(time.time()), "model": "scripted", "usage": usage}
    if STREAMING.search(body[:500] + body[-2000:]):
        chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    return "application/json", json.dumps(
        reply | {"object": "chat.completion", "choices": [choice | {"message": message}]}
    )


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"GET"):
                kind, text = "application/json", json.dumps(arrivals[head.split()[1].decode().rpartition("/")[2]])
            else:
                now = time.monotonic()
                length = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
                kind, text = respond(await reader.readexactly(length), now)
            writer.write(
                f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
            )
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, limit=2**23, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
