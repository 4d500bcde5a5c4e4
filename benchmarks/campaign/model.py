"""The model of the fault campaign, the tools that it calls, and what its provider would bill."""

import random
import uuid
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import replace

import lab  # noqa: F401  It puts `support` on the path.
import psutil
from PIL import Image

from support.picky import Picky
from support.provider import Call, Say, bash

TOOL = """
import asyncio, dawam

async def work(nonce, seconds):
    with open("effects", "a") as file:
        file.write(nonce + "\\n")
    await asyncio.sleep(seconds)
    return "out-" + nonce

@dawam.tool(needs_approval=True)
async def pay(nonce: str, seconds: float) -> str:
    return await work(nonce, seconds)

@dawam.tool
async def hook(nonce: str, seconds: float, timeout: float | None, call: dawam.ToolContext) -> dawam.Deferred:
    with open("hooks", "a") as file:
        file.write(f"{call.session}/{call.call_id}\\n")
    await work(nonce, seconds)
    return dawam.Deferred(timeout=timeout)

@dawam.tool
async def mark(nonce: str, seconds: float) -> str:
    return await work(nonce, seconds)
"""
ROOT_CALLS = {"Bash": 42, "mark": 25, "ViewImage": 3, "Agent": 10, "pay": 5, "hook": 9, "AskUser": 3, "Sleep": 3}
CHILD_CALLS = ROOT_CALLS | {"Bash": 15, "mark": 10, "pay": 20, "hook": 15}
BILLED = "billed-"
"""How the model of a tree with a budget is named, before its root's id."""
USAGE = (1500, 50)
"""The tokens of each request to such a model. That is about the real size of a session's first."""
ENDLESS = "endless-"
"""How the process of a command that never ends by itself is named, before its nonce."""


class Model:
    """Makes calls at random, each with a nonce that it writes down once, and fails when it is told to.

    Each model whose name begins with `picky` also has hidden rules of its own.
    """

    def __init__(self, seed, slow, agents, workspace):
        self.seed, self.root_calls = seed, ROOT_CALLS | {"Agent": agents}
        self.random, self.slow, self.next_failures, self.winding_down = random.Random(seed), slow, deque(), False
        self.billed = defaultdict(list)
        """By root, the requests that were not refused, whether or not the reply was read to its end."""
        self.endless, self.workspace = set(), workspace

    def __call__(self, seen):
        reply = self.reply(seen)
        if seen.model.startswith(BILLED) and isinstance(reply, Say):
            self.billed[seen.model.removeprefix(BILLED)].append(seen)
            # It takes a while, so that requests overlap and faults find them in flight.
            return replace(reply, usage=USAGE, delay=self.random.uniform(0.1, 0.8))
        return reply

    def reply(self, seen):
        with suppress(IndexError):
            return self.next_failures.popleft()
        picky = Picky(f"{self.seed}{seen.model}", [2500, 4000, 10**6])
        if seen.model.startswith("picky") and (refusal := picky.refusal(seen.messages, seen.tokens)):
            return replace(refusal, message=f"{refusal.message} (hidden rule)")
        if not seen.tools:
            return Say("Tasks were done.")
        is_child, is_billed = seen.user_texts[0].startswith("Subtask"), seen.model.startswith(BILLED)
        if self.winding_down or self.random.random() < (0.6 if is_child and seen.turn and not is_billed else 0.3):
            return Say(f"Done for now ({uuid.uuid4().hex[:8]}).")
        weights = CHILD_CALLS if is_child else self.root_calls | ({"Agent": 200} if is_billed else {})
        tools = self.random.choices(list(weights), list(weights.values()), k=self.random.choice([1, 1, 2, 3]))
        return Say("Working.", [self.call(tool) for tool in tools], reasoning=True)

    def call(self, tool):
        nonce, seconds = uuid.uuid4().hex, self.random.uniform(0.5, 3) if self.random.random() < self.slow else 0
        if tool == "Bash" and self.random.random() < 0.08:
            self.endless.add(nonce)
            return bash(f"echo {nonce} >> effects; exec -a {ENDLESS}{nonce} sleep 86400", background=True)
        if tool == "ViewImage":
            # Each image differs, so that a later call cannot put back a blob that a restore has removed.
            Image.frombytes("L", (4, 4), bytes.fromhex(nonce)).save(self.workspace / f"{nonce}.png")
        arguments = {
            "Bash": {"command": f"echo {nonce} >> effects; sleep {seconds:.2f}; echo out-{nonce}; seq 300"},
            "ViewImage": {"path": f"{nonce}.png"},
            "Agent": {"task": f"Subtask {nonce}."},
            "AskUser": {"question": "Shall I?"},
            "Sleep": {"seconds": seconds},
            "hook": {"nonce": nonce, "seconds": seconds + 1, "timeout": self.random.choice([None, None, None, 1])},
        }
        return Call(tool, arguments.get(tool, {"nonce": nonce, "seconds": seconds}))

    def commands(self):
        """The processes of its endless commands that still run, by nonce."""
        found = ((process, (process.info["cmdline"] or [""])[0]) for process in psutil.process_iter(["cmdline"]))
        return {nonce: process for process, name in found if (nonce := name.removeprefix(ENDLESS)) in self.endless}
