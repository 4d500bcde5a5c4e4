"""A server in the background, on a real Temporal server and across a worker's death."""

import re
import sys
import urllib.request
from contextlib import aclosing

import pytest

from support.provider import Call, Say

SERVE = f"echo x >> starts; exec {sys.executable} -m http.server 0 --bind 127.0.0.1"


def developer(seen):
    last = seen.new[-1].text
    if last == "Serve":
        return Say(calls=[Call("Bash", {"command": SERVE, "background": True, "until": "Serving"})])
    if last == "Look":
        return Say(calls=[Call("BashOutput", {"call_id": re.search(r"background as (\w+)", seen.text)[1]})])
    return Say("\n".join(message.text for message in seen.new))


@pytest.mark.slow
@pytest.mark.usefixtures("python_on_path")
async def test_server_is_seen_by_model_and_user_survives_its_worker_and_ends_with_the_session(rig):
    rig.provider.script = developer
    rig.setenv(DAWAM_ROLLOVER_EVENTS=40, A_TOKEN="sesame-open-up-1234", DAWAM_SANDBOX_NETWORK=1)
    worker = rig.spawn("worker", "--task-queue", rig.queue)
    answer = await rig.client.ask(rig.session, "Serve")
    address = re.search(r"\((http://.*)/\)", answer.text)[1]

    def get(path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/?{path}") as response:
            return response.status

    get("first-sesame-open-up-1234")
    shown = (await rig.dawam("status", rig.session)).out
    assert re.search(r"background +call00001 .*echo x", shown) and "GET /?first-[redacted]" in shown
    worker.kill()
    get("second")
    rig.spawn("worker", "--task-queue", rig.queue)
    looked = (await rig.client.ask(rig.session, "Look")).text
    assert ("first" in looked, "second" in looked, "Serving" in looked) == (True, True, False)
    get("third")
    async with aclosing(rig.client.follow(rig.session, live=True)) as updates:
        async for update in updates:
            if update.kind == "live" and "third" in (update.output or {}).get("call00001", ""):
                break
    await rig.client.stop(rig.session, when_idle=True)
    (end,) = await rig.items("exit")
    assert ("third" in end.text, "second" in end.text, (rig.workspace / "starts").read_text()) == (True, False, "x\n")
    assert re.search(r"Bash: echo x.*│ *▒*░+ *│ +[\d.ms]+\n", (await rig.dawam("log", rig.session, "--timeline")).out)
    with pytest.raises(OSError, match="refused"):
        get("fourth")
