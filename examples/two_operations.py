"""A translator that turns one call into two operations, in a program that is its own worker.

python two_operations.py "Describe the file invoices.py"
"""

import asyncio
import hashlib
import sys
import uuid
from collections.abc import Sequence
from pathlib import PurePath

from pydantic import BaseModel

from dawam import Client, InvalidCallError, ModelTranslator, Operation, Outcome, Result, Tool, ToolContext, Work, Worker


class DescribeFile(BaseModel):
    """Give the number of lines and the checksum of a file in the workspace's top folder."""

    name: str


class DescribeFileTranslator(ModelTranslator[DescribeFile]):
    """Runs inside the workflow, so it only describes work and formats the result."""

    name = "DescribeFile"
    arguments = DescribeFile

    def plan(self, call: DescribeFile) -> Sequence[Work]:
        if PurePath(call.name).name != call.name:
            raise InvalidCallError("give a file's name, with no folder")
        return [Work(type=kind, version=1, input=call.name, retry_safe=True) for kind in ("count-lines", "checksum")]

    def format(self, outcomes: Sequence[Outcome]) -> Result:
        lines, checksum = outcomes
        if error := lines.error or checksum.error:
            return Result(text=error, is_error=True)
        return Result(text=f"{lines.output} lines, SHA-256 {checksum.output}")


async def read(operation: Operation, context: ToolContext) -> bytes:
    return await asyncio.to_thread((context.workspace / str(operation.input)).read_bytes)


class CountLines:
    type = "count-lines"
    versions = (1,)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        return Outcome(output=len((await read(operation, context)).splitlines()))


class Checksum:
    type = "checksum"
    versions = (1,)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        return Outcome(output=hashlib.sha256(await read(operation, context)).hexdigest())


describe_file = Tool(DescribeFileTranslator(), [CountLines(), Checksum()])


async def main(prompt: str) -> None:
    session = f"describe-{uuid.uuid4().hex[:8]}"
    client = await Client.connect(task_queue=session)
    async with Worker(client, tools=[describe_file]):
        answer = await client.ask(session, prompt)
        await client.stop(session)
    if answer.state != "answered":
        sys.exit(answer.text)
    print(answer.text)


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:])))
