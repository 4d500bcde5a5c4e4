"""One 30 s command beside ten dependent 2 s steps, with a model that thinks for 0.5 s."""

import asyncio
import json
import os
import re
import time

import httpx
from lab import table, verdict

import dawam
from support.provider import Call, Provider, Say, bash

SLOW, STEP, STEPS, THINKING, POLL = 30, 2, 10, 0.5, 1
CRITICAL_PATH = max(THINKING + SLOW, STEPS * (THINKING + STEP)) + THINKING
PROMPT = "Run the slow command, and the ten steps in order."


def model(seen):
    """The same policy for each loop: start the next step once the last is done, and otherwise wait as it can."""
    time.sleep(THINKING)
    told = "\n".join(message.text for message in seen.messages if message.role != "assistant")
    asked = sum("step" in str(call) for message in seen.messages for call in message.calls)
    calls = []
    if not seen.turn:
        calls.append(Call("Start" if "Start" in seen.tools else "Bash", {"command": f"sleep {SLOW}; echo slow-done"}))
    if asked < STEPS and len(re.findall("step-done", told)) == asked:
        calls.append(bash(f"sleep {STEP}; echo step-done"))
    elif "slow-done" not in told and "Check" in seen.tools:
        calls.append(Call("Check"))
    return Say("" if calls else "done" if "slow-done" in told and asked == STEPS else "waiting", calls)


async def shell(command):
    process = await asyncio.create_subprocess_shell(command, stdout=asyncio.subprocess.PIPE)
    return (await process.communicate())[0].decode()


async def plain_loop(provider, system, tools):
    """No durability. A turn's calls run side by side, and the next turn waits for all of them."""
    messages, background = [{"role": "system", "content": system}, {"role": "user", "content": PROMPT}], []

    async def carry_out(function):
        command = json.loads(function["arguments"]).get("command")
        if function["name"] == "Start":
            background.append(asyncio.create_task(shell(command)))
            return "Started."
        if function["name"] == "Check":
            await asyncio.wait(background, timeout=POLL)
            return background[0].result() if background[0].done() else "Still running."
        return await shell(command)

    async with httpx.AsyncClient(base_url=provider.url) as http:
        while True:
            body = {"model": "scripted", "stream": True, "messages": messages, "tools": tools}
            response = (await http.post("/v1/chat/completions", json=body)).raise_for_status()
            if not (calls := read_calls(response.text)):
                return
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            results = await asyncio.gather(*(carry_out(call["function"]) for call in calls))
            messages += [
                {"role": "tool", "tool_call_id": call["id"], "content": result}
                for call, result in zip(calls, results, strict=True)
            ]


def read_calls(stream):
    calls = {}
    for event in re.findall(r"^data: (\{.*)$", stream, re.MULTILINE):
        for choice in json.loads(event)["choices"]:
            for part in choice["delta"].get("tool_calls") or ():
                blank = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
                for field, piece in part["function"].items():
                    calls.setdefault(part["index"], blank)["function"][field] += piece
    return list(calls.values())


async def timed(name, provider, work):
    provider.requests.clear()
    start = time.monotonic()
    await work
    seconds = time.monotonic() - start
    assert "slow-done" in provider.requests[-1].text and not provider.refused
    return name, round(seconds, 1), len(provider.requests), sum(seen.tokens for seen in provider.requests)


async def overlap(lab, options):
    with Provider(model) as provider:
        os.environ.update(provider.env)
        client = await dawam.Client.connect()
        async with dawam.Worker(client, workspace=lab.workspace, expose=["Bash"]):
            rows = [await timed("Dawam", provider, client.ask("overlap", PROMPT))]
        # The plain loops get the same prompt and Bash definition, so that tokens compare.
        system, tools = provider.requests[0].system, provider.requests[0].body["tools"]
        more = [
            {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
            for name in ("Start", "Check")
        ]
        rows.append(await timed("Blocking loop", provider, plain_loop(provider, system, tools)))
        rows.append(await timed(f"Polling loop, every {POLL} s", provider, plain_loop(provider, system, tools + more)))
    table((f"Critical path: {CRITICAL_PATH:g} s", "seconds", "requests", "input tokens"), *rows)
    verdict("Overlap, against the critical path", rows[0][1] / CRITICAL_PATH, 1.15)
