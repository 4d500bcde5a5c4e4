"""A Chat Completions server that is cheap enough to stay out of what is measured.

The prompt is the script: for `bench:SESSION:N:TOOL` the model calls TOOL N times, each after the last result, and
then says "done". It takes no time, unless the script ends in `:SECONDS`. Then each reply begins with that many seconds
of words, one event a word. The tool `Hold` stands for a Bash command that makes the file `SESSION.hold`, and
runs until that is gone.

It searches the request's bytes and never parses them. `GET /arrivals/SESSION` gives `[step, monotonic seconds]` for
each request that moved the work on. For a script with `:SECONDS`, `GET /requests/SESSION` describes every request, and
`GET /words/SESSION` gives, for each streamed reply, the time at which each of its words was sent.

With the argument N, it refuses every Nth request of such a script, and asks for a retry after a second.
"""

import asyncio
import itertools
import json
import re
import sys
import time
from collections import defaultdict

SCRIPT = re.compile(rb"bench:([\w-]+):(\d+):(\w+)(?::(\d+))?")
STEP = re.compile(rb"step-(\d+)")
RECORD = re.compile(rb"[a-z ]{4000}")
STREAMING = re.compile(rb'"stream": ?true')
WORDS_A_SECOND = 25
WORDS = ["Next ", "I ", "shall ", "look ", "up ", "another ", "record, ", "and ", "compare ", "them. "]
REFUSE_EVERY = int(sys.argv[1]) if sys.argv[1:] else None
REFUSAL = b"HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n"
arrivals, requests, words = defaultdict(list), defaultdict(list), defaultdict(list)
request_numbers = itertools.count(1)


def decide(script, body, now):
    """The message, and for how many seconds the model talks before it."""
    if not script:
        return {"content": "Records were looked up."}, 0
    last = STEP.match(body, body.rfind(b"step-", script.end())) if b"step-" in body[script.end() :] else None
    # A model that went on without its result would flatter an asynchronous harness.
    if last and body.find(b"Still running", last.end()) > 0 > body.find(b"[Result of", last.end()):
        return {"content": "waiting"}, 0
    if last and not RECORD.search(body, last.end()):
        return {"content": "the record did not arrive"}, 0
    step, session, tool, seconds = int(last[1]) + 1 if last else 0, script[1].decode(), script[3], int(script[4] or 0)
    arrivals[session].append([step, now])
    if step >= int(script[2]):
        return {"content": "done"}, seconds
    hold = f"touch {session}.hold; while [ -e {session}.hold ]; do sleep 0.1; done; " if tool == b"Hold" else ""
    if tool in (b"Bash", b"Hold"):
        function = {"name": "Bash", "arguments": json.dumps({"command": f"{hold}cat record # step-{step}"})}
    else:
        function = {"name": tool.decode(), "arguments": json.dumps({"key": f"step-{step}"})}
    call = {"index": 0, "id": f"call_{step}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}, seconds


def whole(kind, text):
    return f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()


def chunked(text):
    return f"{len(text):x}\r\n{text}\r\n".encode()


def event(reply, choice):
    return f"data: {json.dumps(reply | {'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"


async def talk(reader, writer, events, count, times):
    """Write `count` events at the pace of speech. A timer's callback costs much less than a task that sleeps."""
    loop = asyncio.get_running_loop()
    start, ended = loop.time(), loop.create_future()

    def say(number):
        if reader.at_eof() or writer.is_closing():
            ended.set_exception(ConnectionResetError())
        elif number == count:
            ended.set_result(None)
        else:
            times.append(time.monotonic())
            writer.write(events[number % len(events)])
            loop.call_at(start + (number + 1) / WORDS_A_SECOND, say, number + 1)

    say(0)
    await ended


async def respond(reader, writer, script, body, now):
    message, seconds = decide(script, body, now)
    message, count = {"role": "assistant", **message}, seconds * WORDS_A_SECOND
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {
        "prompt_tokens": len(body) // 4,
        "completion_tokens": count + 8,
        "total_tokens": len(body) // 4 + count + 8,
    }
    reply = {"id": f"reply-{now}", "created": int(time.time()), "model": "scripted"}
    if not STREAMING.search(body[:500] + body[-2000:]):
        if seconds:
            await asyncio.sleep(seconds)
            message["content"] = "".join(WORDS[n % len(WORDS)] for n in range(count)) + (message["content"] or "")
        reply |= {"object": "chat.completion", "usage": usage, "choices": [choice | {"message": message}]}
        writer.write(whole("application/json", json.dumps(reply)))
        return
    ending = event(reply | {"usage": usage}, choice | {"delta": message}) + "data: [DONE]\n\n"
    if not seconds:
        writer.write(whole("text/event-stream", ending))
        return
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
    events = [chunked(event(reply, {"index": 0, "finish_reason": None, "delta": {"content": word}})) for word in WORDS]
    words[script[1].decode()].append(times := [])
    await talk(reader, writer, events, count, times)
    writer.write(chunked(ending) + chunked(""))


async def complete(reader, writer, head):
    now = time.monotonic()
    body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
    script = None if b"Summarize it now" in body[-500:] else SCRIPT.match(body, body.rfind(b"bench:"))
    request = {"began": now, "ended": None, "whole": False, "refused": False}
    if script and script[4]:
        request["hash"] = hash(body)
        request["refused"] = bool(REFUSE_EVERY) and next(request_numbers) % REFUSE_EVERY == 0
        requests[script[1].decode()].append(request)
    try:
        if request["refused"]:
            writer.write(REFUSAL)
        else:
            await respond(reader, writer, script, body, now)
        request["whole"] = True
    finally:
        request["ended"] = time.monotonic()


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"GET"):
                *_, kind, session = head.split()[1].decode().split("/")
                records = {"arrivals": arrivals, "requests": requests, "words": words}[kind]
                writer.write(whole("application/json", json.dumps(records[session])))
            else:
                await complete(reader, writer, head)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, limit=2**23, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
