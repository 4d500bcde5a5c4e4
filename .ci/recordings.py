"""Check that recorded provider responses read as their index says.

    python .ci/recordings.py FOLDER

Each is served on loopback to the real adapter, whole and then in small chunks.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from dawam.activities.llm.base import ProviderError
from dawam.activities.llm.providers import Providers
from dawam.session.context.messages import Request, UserMessage
from support.provider import Provider, Raw

PREFIXES = {"chat": "chat", "responses": "openai", "messages": "anthropic"}


async def read(providers, entry):
    """What the adapter makes of the response, in the index's terms."""
    adapter, name = providers.resolve(f"{PREFIXES[entry['protocol']]}:{entry.get('model') or 'model'}")
    pieces = []
    try:
        reply = await adapter.complete(Request(name, "", [UserMessage("Hello")]), pieces.append)
    except ProviderError as error:
        return {"error": str(error), "retry": error.kind == "transient", "overflow": error.kind == "overflow"}
    calls = [{"name": call.name, "arguments": parsed(call.arguments)} for call in reply.calls]
    return {
        "text": reply.text,
        "streamed": "".join(pieces),
        "calls": calls,
        "stop": reply.stop,
        **dict(reply.usage or {}),
    }


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def differences(expected, found):
    if "error" in found and "error" not in expected:
        yield f"failed: {found['error']}"
        return
    if "text" in expected:
        expected = {**expected, "streamed": expected["text"]}
    for name, value in expected.items():
        # An adapter adds the status and advice to the provider's message.
        same = name in found and (value.strip() in found[name] if name == "error" else value == found[name])
        if not same:
            yield f"{name}: expected {value!r}, found {found.get(name)!r}"


async def main(folder):
    index = json.loads((folder / "index.json").read_bytes())
    providers = Providers(stall_timeout=10)
    failed = 0
    with Provider() as server:
        os.environ.update(server.env)
        for entry in index:
            body = (folder / entry["file"]).read_bytes()
            content_type = "text/event-stream" if entry["file"].endswith(".sse") else "application/json"
            problems = set()
            for size in len(body) + 1, 61:
                chunks = [body[start : start + size] for start in range(0, len(body), size)]
                server.script = [Raw(chunks, entry["status"], content_type, entry.get("headers"))]
                problems.update(differences(entry["expected"], await read(providers, entry)))
            failed += bool(problems)
            for problem in sorted(problems):
                print(f"{entry['file']}: {problem}")
        await providers.aclose()
    print(f"{len(index) - failed} of {len(index)} recordings read as expected")
    return 1 if failed or not index else 0


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "index.json").is_file():
        sys.exit("usage: recordings.py FOLDER, where FOLDER holds index.json")
    sys.exit(asyncio.run(main(Path(sys.argv[1]))))
