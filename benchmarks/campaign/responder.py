"""Plays the outside world: it approves or denies held calls, and sends results to waiting calls.

It sends only to root sessions. A descendant's call is named by its path, as the root's log shows it.
"""

import asyncio
import random
import uuid
from collections import defaultdict

from lab import patiently

from dawam.client import building, sending
from dawam.session.inputs import inbox

SENT = "sent-"
"""How each result from outside begins."""


class Responder:
    def __init__(self, connection, roots, seed):
        self.connection, self.roots, self.random = connection, roots, random.Random(seed)
        self.tasks, self.noticed, self.finished = defaultdict(list), set(), set()

    async def control(self, session, action, times=1):
        """Send a control. With `times` above 1, it is delivered again under the same id."""
        message = building.control(action)
        async with self.roots[session].sending:
            for _ in range(times):
                await patiently(sending.deliver, self.connection, session, message, "dawam")
        self.roots[session].controls[message.id] = action

    def later(self, session, action, seconds=0):
        async def send(times):
            await asyncio.sleep(seconds)
            await self.control(session, action, times)

        if session not in self.finished:
            self.tasks[session].append(asyncio.create_task(send(self.random.choice([1, 1, 2]))))

    async def finish(self, session):
        """Send what is still due to a session, and nothing after that."""
        self.finished.add(session)
        await asyncio.gather(*self.tasks[session])

    def see(self, session, item):
        if item.kind == "call" and item.held:
            self._answer(session, item.call_id, "approval")
        elif item.kind == "waiting":
            self._answer(session, item.call_id, item.wait.on)
        elif item.kind == "bulletin":
            for call in item.bulletin.calls or ():
                self._answer(session, f"{item.bulletin.call_id}/{call.call_id}", call.waits_for)

    async def answer_hooks(self, file):
        """The tool `hook` writes its call's path to this file as it starts, so these results race with its return."""
        with file.open() as lines:
            while True:
                for line in lines.readlines():
                    root, _, path = line.strip().partition("/")
                    if self.random.random() < 0.5:
                        self.later(root, result_for(path))
                await asyncio.sleep(0.05)

    def _answer(self, session, path, waits_for):
        """A call may get two answers that differ. Only one of them can count."""
        if waits_for not in ("approval", "result", "question") or (session, path) in self.noticed:
            return
        self.noticed.add((session, path))
        for _ in range(self.random.choice([1, 1, 2])):
            decision = inbox.Approve if self.random.random() < 0.75 else inbox.Deny
            action = decision(call_id=path) if waits_for == "approval" else result_for(path)
            self.later(session, action, self.random.choice([0, 0, 0.5, 3]))


def result_for(path):
    return inbox.Complete(call_id=path, text=SENT + uuid.uuid4().hex)
