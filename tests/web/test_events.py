"""The event stream: each item once, whatever happens to the session, the server or the reader."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest

from dawam.frontends.web import events, followers
from dawam.store.log.history import History
from support.obedient import WAIT
from support.provider import Say
from support.rig import until
from support.web import at, folder_of, mounted


@pytest.fixture
def asked(monkeypatch):
    """The names of the reads that this process asks of Temporal. They are passed on as they are."""
    names = []
    for name, real in {"describe": History.describe, "pages": History.pages, "read": History.read}.items():

        def counted(*arguments, name=name, real=real, **options):
            names.append(name)
            return real(*arguments, **options)

        monkeypatch.setattr(History, name, counted)
    return names


def follower_tasks():
    return [
        task for task in asyncio.all_tasks() if getattr(task.get_coro(), "__qualname__", "") == "SharedFollower._follow"
    ]


@pytest.mark.slow
async def test_one_stream_lasts_from_before_the_session_through_a_fork_and_a_resume(rig, anyone):
    elsewhere = await rig.connect()
    async with anyone.following(rig.session) as stream, await rig.worker():
        await elsewhere.ask(rig.session, "say One")
        await elsewhere.fork(rig.session, 2)
        await elsewhere.stop(rig.session)
        await stream.sees("closed")
        await elsewhere.ask(rig.session, "say Two")
        items = await rig.items()
        await until(lambda: len(stream.ids) >= len(items))
    assert stream.ids == [item.seq for item in items] == [one["seq"] for one in stream.events if "seq" in one]
    assert stream.of("fork")[0]["point"] == {"seq": 2, "unfinished": True}
    for last in range(0, len(items) + 1, 3):
        assert [one["seq"] for one in await anyone.log(rig.session, after=last)] == stream.ids[last:]
    beyond = await anyone.get(at(rig.session, "events"), headers={"Last-Event-ID": "999"})
    assert (beyond.status_code, f"ends at {len(items)}" in beyond.text) == (409, True)


@pytest.mark.slow
async def test_a_stream_goes_on_through_rollovers_and_a_termination(rig, anyone):
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    async with anyone.following(rig.session) as stream, await rig.worker():
        for number in range(8):
            await anyone.ask(rig.session, f"say {number}")
            if number == 4:
                await rig.temporal.get_workflow_handle(rig.session).terminate()
        await stream.sees("answer", 8)
    assert stream.ids == [item.seq for item in await rig.items()]


@pytest.mark.slow
async def test_a_stream_ends_when_its_session_is_removed(rig, anyone):
    async with await rig.worker(), anyone.following(rig.session) as stream:
        await anyone.ask(rig.session, "say One")
        await rig.client.stop(rig.session)
        await stream.sees("closed")
        await rig.client.remove(rig.session)
        await anyone.ask(rig.session, "say Two")
        await stream.reading
    assert [one["text"] for one in stream.of("answer")] == ["One"]
    assert stream.events[-1]["kind"] == "error"


@pytest.mark.slow
async def test_live_text_and_output_come_between_the_items_with_no_id(rig, anyone):
    async with await rig.worker(), anyone.following(rig.session) as stream:
        text = (await anyone.ask(rig.session, "slowly a b c d e f g h"))["text"]
        await stream.sees("answer")
        deltas = stream.of("delta")
        assert [one["first"] for one in deltas[:2]] == [True, False]
        assert text.startswith("".join(one["text"] for one in deltas))
        assert stream.events.index(deltas[-1]) < stream.events.index(stream.of("response")[0])
        await anyone.say(rig.session, f"bash echo building; {WAIT}")
        await until(
            lambda: [one for one in stream.of("live") if "building" in one.get("output", {}).get("call00001", "")]
        )
        (await folder_of(rig) / "go").touch()
        await stream.sees("answer", 2)
    assert stream.ids == [item.seq for item in await rig.items()]


@pytest.mark.slow
async def test_readers_share_one_follower_which_asks_nothing_while_idle(rig, caller, asked):
    http = caller(sessions=True, write=True, grants={"details"})
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(http.following(rig.session)) for _ in range(20)]
        async with await rig.worker():
            await http.ask(rig.session, "say Hello")
        for stream in streams:
            await stream.sees("answer")
        assert len(follower_tasks()) == 1
        await asyncio.sleep(1.2)
        asked.clear()
        await asyncio.sleep(2.2)
        assert asked == []
        await http.say(rig.session, "say Again")
        await until(lambda: [one for one in streams[0].of("live") if rig.queue in one.get("waiting_for", "")])
    await until(lambda: not follower_tasks())


@pytest.mark.slow
async def test_a_reader_that_stalls_holds_one_page_delays_nobody_and_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(followers, "KEPT_BYTES", 500_000)
    monkeypatch.setattr(events, "STALLED_SECONDS", 3)
    rig.setenv(DAWAM_CONTEXT_WINDOW=100_000_000)
    rig.provider.script = lambda seen: Say("x" * 400_000)
    async with mounted(rig.client) as caller, await rig.worker():
        http, loop = caller(sessions=True, write=True), asyncio.get_running_loop()
        with socket.socket() as stalled:
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stalled.setblocking(False)
            await loop.sock_connect(stalled, (http.base_url.host, http.base_url.port))
            request = f"GET /agent{at(rig.session, 'events')} HTTP/1.1\r\nHost: a\r\nWho: {http.headers['who']}\r\n\r\n"
            await loop.sock_sendall(stalled, request.encode())
            async with http.following(rig.session) as stream:
                feed = follower_tasks()[0].get_coro().cr_frame.f_locals["self"]
                await until(lambda: len(feed.readers) == 2)
                for _ in range(10):
                    await http.ask(rig.session, "More")
                await stream.sees("answer", 10)
                await until(lambda: len(feed.readers) == 1)
                assert sum(entry.size for entry in feed._latest) <= 500_000
                assert sum(entry.size for entry in await feed.after(0)) < 1_000_000
                late = await http.log(rig.session)
        assert [one["seq"] for one in late] == stream.ids == [item.seq for item in await rig.items()]
