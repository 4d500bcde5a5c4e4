"""The Check activity, which validates the model's answer against the session's output schema.

A schema comes from the user, and a `pattern` in it can take for ever to match. A regular expression holds the GIL until
it ends, so even in a thread it would stall every session of the worker. Schemas are therefore applied in a few child
processes, each of which ends itself if one check takes too long.

The pools of well-known libraries do not fit. anyio and multiprocessing (which pebble uses) either run the application's
`__main__` again or fork a process that has Temporal's threads. loky fails every pending check when one process is
killed. anyio and loky also put the current folder, which may be a workspace, on the child's import path.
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

from dawam.activities.heartbeat import heartbeating
from dawam.session.commands import Check, Verdict
from dawam.session.record import explain
from dawam.session.text import clean
from dawam.workflows.payloads import Activity

from .checker_process import CPU_SECONDS

_PROCESSES = 4
_LONGEST_LINE = 2**28
_TOO_SLOW = f"checking it took more than {CPU_SECONDS} s. Look for a costly `pattern` or `$ref` in the schema"


class Checker:
    def __init__(self, outputs: Iterable[type[BaseModel]] = ()) -> None:
        """`outputs` are the output classes of the worker's agents. A class is used in place of its own schema."""
        self._outputs = [(json.loads(json.dumps(output.model_json_schema())), output) for output in outputs]
        self._idle: list[asyncio.subprocess.Process] = []
        self._slots = asyncio.Semaphore(_PROCESSES)

    @activity.defn(name=Activity.CHECK)
    async def check(self, check: Check) -> Verdict:
        outputs = [output for schema, output in self._outputs if schema == check.output_schema]
        with heartbeating():
            # With an output class, the process only extracts the JSON. The class exists only in this process.
            answer, problem = await self._run_in_process({} if outputs else check.output_schema, check.reply)
            if outputs and not problem:
                problem = await asyncio.to_thread(_problem_with, answer, outputs)
        return Verdict(answer=answer, problem=problem)

    async def schema_problem(self, schema: dict[str, Any]) -> str | None:
        """What is wrong with the schema itself, if anything."""
        _, problem = await self._run_in_process(schema, None)
        return f"output_schema: {problem}" if problem == _TOO_SLOW else problem

    async def aclose(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _run_in_process(self, schema: dict[str, Any], reply: str | None) -> tuple[str, str | None]:
        async with self._slots:
            process = self._idle.pop() if self._idle else await _start_process()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(json.dumps([schema, reply]).encode() + b"\n")
                line = await process.stdout.readline()
            except BaseException:
                await _kill(process)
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
        except Exception as error:  # The exception's message may quote a secret, so give only its type.
            problem = f"a validator of {output.__name__} raised {type(error).__name__}"
        else:
            return None
    return problem


async def _start_process() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        # -P keeps the current folder off the import path.
        *(sys.executable, "-P", "-m", f"{__package__}.checker_process"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        limit=_LONGEST_LINE,
        start_new_session=True,
    )


async def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
