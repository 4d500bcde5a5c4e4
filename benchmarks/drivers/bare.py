"""A bare loop that does only what Dawam's promises demand, with none of Dawam's code.

It streams from the model, records each step as a marker before it acts on it, and syncs a claim before a tool runs and
the outcome after. It validates nothing, and keeps its transcripts in memory.

With `Bash`, the tool is a command. It runs as a plain child process, with no supervisor that could outlive the worker.
"""

import asyncio
import json
import os
import sys
import uuid
from datetime import timedelta
from pathlib import Path

import httpx
import pydantic_core
import work
from stopwatch import MODEL_URL, QUEUE, TEMPORAL, measure, prompt
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.service import GrpcCompression
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

LIMIT = {"start_to_close_timeout": timedelta(minutes=1)}
TOOL = sys.argv[1]
transcripts, clients = {}, {}


def write_durably(path, text):
    with path.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


@activity.defn
async def record(message: dict) -> dict:
    transcripts.setdefault(activity.info().workflow_id, []).append(message)
    return message


@activity.defn
async def think() -> dict:
    session = activity.info().workflow_id
    if session not in clients:
        clients[session] = httpx.AsyncClient(verify=False, timeout=60)
    body = pydantic_core.to_json({"model": "scripted", "stream": True, "messages": transcripts[session]})
    response = await clients[session].post(f"{MODEL_URL}/chat/completions", content=body)
    return json.loads(response.text.partition("\n")[0].removeprefix("data: "))["choices"][0]["delta"]


async def bash(command):
    process = await asyncio.create_subprocess_exec("bash", "-c", command, stdout=asyncio.subprocess.PIPE)
    return (await process.communicate())[0].decode()


@activity.defn
async def act(call: dict) -> dict:
    name = uuid.uuid4().hex
    await asyncio.to_thread(write_durably, Path(f"{name}.claim"), "started")
    text = await (bash if TOOL == "Bash" else work.lookup)(**json.loads(call["function"]["arguments"]))
    await asyncio.to_thread(write_durably, Path(f"{name}.outcome"), text)
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


@workflow.defn
class Bare:
    @workflow.run
    async def run(self, text: str) -> str:
        message = {"role": "user", "content": text}
        while True:
            await workflow.execute_local_activity(record, message, **LIMIT)
            reply = await workflow.execute_activity(think, **LIMIT)
            await workflow.execute_local_activity(record, reply, **LIMIT)
            if not reply.get("tool_calls"):
                return reply["content"]
            message = await workflow.execute_activity(act, reply["tool_calls"][0], **LIMIT)


async def main():
    Path("record").write_text(work.record(0))
    client = await Client.connect(TEMPORAL, grpc_compression=GrpcCompression.NONE)

    def run(session, turns):
        return client.execute_workflow(Bare.run, prompt(session, turns, TOOL), id=session, task_queue=QUEUE)

    runner = UnsandboxedWorkflowRunner()  # as in Dawam's worker
    async with Worker(
        client, task_queue=QUEUE, workflow_runner=runner, workflows=[Bare], activities=[record, think, act]
    ):
        await measure(run, client=client)


asyncio.run(main())
