"""The app mounted under a real server, and a reader of its streams."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import httpx
import uvicorn
from starlette.applications import Starlette

import dawam

from .rig import until


@asynccontextmanager
async def listening(app):
    """Gives the server's address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as bound:
        serving = asyncio.create_task(server.serve([bound]))
        try:
            await until(lambda: server.started)
            yield f"http://127.0.0.1:{bound.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


@asynccontextmanager
async def mounted(client, **options):
    """Gives a function from the fields of an Access to a caller who has it."""
    accesses, callers, app = {}, [], Starlette()
    app.mount(
        "/agent", dawam.asgi(client, authorize=lambda request: accesses.get(request.headers.get("who")), **options)
    )

    def caller(**fields):
        accesses[who := uuid4().hex] = dawam.Access(**fields) if fields else None
        callers.append(Http(f"{url}/agent", who=who))
        return callers[-1]

    async with listening(app) as url:
        try:
            yield caller
        finally:
            for one in callers:
                await one.aclose()


async def folder_of(rig, session=None):
    """A session that a caller starts has a folder of its own, which is known once a worker has taken it up."""
    return Path((await rig.client.status(session or rig.session)).workspace)


def at(session, *rest):
    return "/".join(["/sessions", *(quote(str(part), safe="") for part in (session, *rest))])


class Http(httpx.AsyncClient):
    def __init__(self, url, **headers):
        # With no TLS to verify, there is no need to load the certificates, which is slow.
        transport = httpx.AsyncHTTPTransport(verify=False, limits=httpx.Limits(max_connections=None))
        super().__init__(base_url=url, headers=headers, timeout=60, trust_env=False, transport=transport)

    async def say(self, session, text, **fields):
        signal = {"id": uuid4().hex, "type": "external-input", "payload": text} | fields
        return await self.post(at(session, "inputs"), json=signal)

    async def control(self, session, action, id=None, **fields):
        return await self.say(session, {"action": action, **fields}, type="control", id=id or uuid4().hex)

    async def settled(self, session, sent, **query):
        assert sent.status_code == 202, sent.text
        return (await self.get(at(session, "answers", sent.json()["id"]), params={"wait": 30, **query})).json()

    async def ask(self, session, text, **fields):
        return await self.settled(session, await self.say(session, text, **fields))

    async def log(self, session, **query):
        response = await self.get(at(session, "events"), params={"follow": False, **query})
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]

    @asynccontextmanager
    async def following(self, session, last=None):
        headers = {} if last is None else {"Last-Event-ID": str(last)}
        async with self.stream("GET", at(session, "events"), headers=headers) as response:
            assert response.status_code == 200, await response.aread()
            stream = Stream(response)
            try:
                yield stream
            finally:
                stream.reading.cancel()
                await asyncio.gather(stream.reading, return_exceptions=True)


class Stream:
    """`events` has the data of each whole event so far, and `ids` the ids of those that had one."""

    def __init__(self, response):
        self.events, self.ids = [], []
        self.reading = asyncio.create_task(self._read(response))

    async def _read(self, response):
        fields = {}
        async for line in response.aiter_lines():
            name, _, value = line.partition(": ")
            fields[name] = value
            if not line:
                self.events += [json.loads(fields["data"])] if "data" in fields else []
                self.ids += [int(fields["id"])] if "id" in fields else []
                fields = {}

    def of(self, kind):
        return [event for event in self.events if event["kind"] == kind]

    async def sees(self, kind, count=1):
        await until(lambda: len(self.of(kind)) >= count)
        return self.of(kind)[count - 1]
