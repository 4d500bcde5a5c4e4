"""A worker that the last release and this one can both run. Its argument is the queue."""

import asyncio
import logging
import signal
import sys
from pathlib import Path

import dawam


def _take_effect(token):
    with Path("effects").open("a") as file:
        file.write(f"{token}\n")
    return f"did {token}"


@dawam.tool
async def pay(token: str) -> str:
    """Have an effect, and take a moment."""
    done = _take_effect(token)
    await asyncio.sleep(0.2)
    return done


@dawam.tool(needs_approval=True)
def refund(token: str) -> str:
    """Have an effect, once a person agrees."""
    return _take_effect(token)


async def serve(queue):
    # The last release has no handler of its own.
    ending = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ending.set)
    client = await dawam.Client.connect(task_queue=queue)
    async with dawam.Worker(client, tools=[pay, refund], expose=["pay", "refund", "Bash", "Agent"]):
        print(f"serving from {Path(dawam.__file__).parent}", flush=True)
        await ending.wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(serve(sys.argv[1]))
