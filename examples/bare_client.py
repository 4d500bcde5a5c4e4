"""Drive a session with nothing but Temporal's SDK. Start `dawam worker`, and then:

python bare_client.py SESSION INPUT_ID "What is in this folder?"

The same input id again prints the same answer, and costs no turn.
"""

import asyncio
import os
import sys

from temporalio.client import Client


async def main(session: str, input_id: str, text: str) -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233"))
    await client.start_workflow(
        "Session",
        id=session,
        task_queue="dawam",
        start_signal="input",
        start_signal_args=[{"id": input_id, "type": "external-input", "payload": text}],
    )
    # A handle without a run id follows the session from one run to the next.
    handle = client.get_workflow_handle(session)
    while True:
        answer = await handle.query("answer", input_id)
        if answer["state"] not in ("unknown", "pending"):
            break
        await asyncio.sleep(0.2)
    if answer["state"] != "answered":
        sys.exit(f"{answer['state']}: {answer['text']}")
    print(answer["text"])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
