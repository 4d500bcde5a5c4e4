"""`dawam demo --web`: the page, on a throwaway server with a few scripted sessions."""

import asyncio
import tempfile
from pathlib import Path

from dawam.config import Config
from dawam.frontends.cli.quiet import silence_logs
from dawam.frontends.cli.service.workers import stop_request
from dawam.frontends.cli.text import out
from dawam.frontends.web import require_extra
from dawam.session.settings.fields import Settings
from dawam.testing import serving

from . import shop


async def demo_web() -> None:
    require_extra()
    from dawam.frontends.web.serving import Listener

    out("Dawam demo. The model is SCRIPTED, at made-up prices. The server, the worker and the commands are real.")
    silence_logs()
    listener = Listener(Config.model_construct(), "127.0.0.1", 0)
    with (
        stop_request(is_command=True) as ending,
        listener.socket,
        tempfile.TemporaryDirectory(prefix="dawam-demo-") as folder,
    ):
        for name, text in shop.FILES.items():
            Path(folder, name).write_text(text)
        async with serving(shop.Model(), workspace=folder, **shop.WORKER) as client:

            async def begin() -> None:
                # The work starts once there is someone to watch it.
                await listener.token_used.wait()
                for session, (team, prompt) in shop.SESSIONS.items():
                    await client.send(session, prompt, settings=Settings(labels={"team": team}))

            out("Open this link. Ctrl-C ends the demo, and deletes all that it made.\n")
            out(f"{listener.link}&session={shop.SHOWN}")
            async with asyncio.TaskGroup() as tasks:
                beginning = tasks.create_task(begin())
                await listener.serve(client, ending)
                beginning.cancel()
