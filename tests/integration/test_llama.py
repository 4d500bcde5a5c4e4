"""A whole session against llama.cpp's real server."""

import pytest

from dawam import Settings

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


async def test_session_recovers_from_the_real_overflow_error(rig, llama):
    """The session is told of a window far larger than the server's, so only the error can start a compaction."""
    rig.setenv(**llama.env)
    settings = Settings(model="chat:model", tools=(), context_window=100_000)
    async with await rig.worker():
        for number in range(6):
            text = f"Note {number}: {'one two three ' * (llama.context_window // 12)}"
            assert (await rig.client.ask(rig.session, text, settings=None if number else settings)).state == "answered"
        answer = await rig.client.ask(rig.session, "What is the capital of France?")
    assert answer.state == "answered"
    assert answer.text.strip()
    assert {item.cause for item in await rig.items("aborted")} == {"overflow"}
    assert await rig.items("compaction")
