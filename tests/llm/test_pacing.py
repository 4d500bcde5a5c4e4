"""A stream that nobody watches is read with pauses."""

import asyncio
import json

import pytest

from dawam.activities.llm import events

WORDS = [f"word{number} " for number in range(8)]


def _event(finish=None, **delta):
    return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n".encode()


class SlowProvider:
    """A provider that pauses before each word."""

    def __init__(self):
        self.has_said_all, self.is_hung_up = asyncio.Event(), asyncio.Event()

    async def serve(self, reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        for word in WORDS:
            await asyncio.sleep(0.03)
            writer.write(_event(content=word))
        writer.write(_event("stop") + b"data: [DONE]\n\n")
        writer.write_eof()
        self.has_said_all.set()
        try:
            await reader.read()
        except ConnectionError:
            pass
        finally:
            self.is_hung_up.set()
            writer.close()


@pytest.fixture
async def provider(server, monkeypatch):
    provider = SlowProvider()
    async with await asyncio.start_server(provider.serve, "127.0.0.1", 0) as listener:
        monkeypatch.setenv("DAWAM_CHAT_BASE_URL", f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1")
        yield provider


@pytest.fixture
def _endless_pauses(monkeypatch):
    monkeypatch.setattr(events, "_LONGEST_PAUSE", 3600)
    monkeypatch.setattr(events, "_PAUSE_SHARE", 3600)


async def test_unwatched_stream_loses_no_word(provider, ask):
    events.is_watched.set(lambda: False)
    pieces = []
    reply = await ask("chat:model", on_text=pieces.append)
    assert (pieces, reply.text) == (WORDS, "".join(WORDS))


@pytest.mark.usefixtures("_endless_pauses")
async def test_watched_stream_never_pauses(provider, ask):
    events.is_watched.set(lambda: True)
    assert (await asyncio.wait_for(ask("chat:model"), 10)).text == "".join(WORDS)


@pytest.mark.usefixtures("_endless_pauses")
async def test_unwatched_stream_pauses_and_a_cancel_closes_it_meanwhile(provider, ask):
    events.is_watched.set(lambda: False)
    pieces = []
    asking = asyncio.create_task(ask("chat:model", on_text=pieces.append))
    await asyncio.wait_for(provider.has_said_all.wait(), 10)
    assert len(pieces) < len(WORDS) - 2
    asking.cancel()
    await asyncio.wait_for(provider.is_hung_up.wait(), 10)
