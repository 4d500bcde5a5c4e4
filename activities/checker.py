"""The Check activity, and the processes in which it applies output schemas.

A regular expression holds the interpreter's lock until it ends, so in a thread it would still stall every session.
"""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError
from temporalio import activity

from dawam.session.commands import Check, Verdict
from dawam.session.record import explain
from dawam.session.text import clean
from dawam.workflows.payloads import Activity

from .checker_process import SECONDS
from .heartbeat import heartbeating

_PROCESSES = 4
_LONGEST_LINE = 2**28
_TOO_SLOW = f"checking it took more than {SECONDS} s. Look for a costly `pattern` or `$ref` in the schema"


class Checker:
    def __init__(self, outputs: Iterable[type[BaseModel]] = ()) -> None:
        """`outputs` are the classes of the worker's agents. Each is applied in place of its schema."""
        self._outputs = [(json.loads(json.dumps(output.model_json_schema())), output) for output in outputs]
        self._idle: list[asyncio.subprocess.Process] = []
        self._slots = asyncio.Semaphore(_PROCESSES)

    @activity.defn(name=Activity.CHECK)
    async def check(self, check: Check) -> Verdict:
        outputs = [output for schema, output in self._outputs if schema == check.output_schema]
        with heartbeating():
            answer, problem = await self._ask({} if outputs else check.output_schema, check.reply)
            if outputs and not problem:
                problem = await asyncio.to_thread(_problem_with, answer, outputs)
        return Verdict(answer=answer, problem=problem)

    async def schema_problem(self, schema: dict[str, Any]) -> str | None:
        _, problem = await self._ask(schema, None)
        return f"output_schema: {problem}" if problem == _TOO_SLOW else problem

    async def aclose(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask(self, schema: dict[str, Any], reply: str | None) -> tuple[str, str | None]:
        async with self._slots:
            process = self._idle.pop() if self._idle else await _start()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(json.dumps([schema, reply]).encode() + b"\n")
                line = await process.stdout.readline()
            except BaseException:
                await _end(process)
                raise
            if line:
                self._idle.append(process)
                answer, problem = json.loads(line)
                return answer, problem
            if await process.wait() == -signal.SIGPROF:
                return "", _TOO_SLOW
            raise RuntimeError(f"the process that checks schemas ended with code {process.returncode}")


def _problem_with(answer: str, outputs: Sequence[type[BaseModel]]) -> str | None:
    """Several classes may have one schema, and then any of them may accept the answer."""
    problem = None
    for output in outputs:
        try:
            output.model_validate_json(answer)
        except ValidationError as error:
            problem = clean(explain(error))
        except Exception as error:  # Its message may quote a secret, as that of a tool's bug may.
            problem = f"a validator of {output.__name__} raised {type(error).__name__}"
        else:
            return None
    return problem


async def _start() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        # With -P, no file in the current folder can stand in for a module. That folder may be a workspace.
        *(sys.executable, "-P", "-m", f"{__package__}.checker_process"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        limit=_LONGEST_LINE,
        start_new_session=True,
    )


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
