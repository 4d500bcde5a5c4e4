"""What the terminal shows of the decisions of hooks, and how it serves a session that has hooks."""

import shutil

import pytest

from support import strict_hooks
from support.strict_hooks import REFUSED, Strict

pytestmark = pytest.mark.slow


async def test_chat_gives_each_reason_and_asks_again_after_a_refused_denial(rig, terminal, inline):
    async with await rig.worker(hooks=Strict()):
        chat = terminal(160)
        chat.dawam("chat", "--session", rig.session, "--task-queue", rig.queue)
        await chat.shows("/help")
        for typed, shown in [
            (REFUSED, "An input was rejected: No fruit here"),
            ("bash echo banned", "Heard: Not run: Not on a Sunday"),
            ("bash echo risky", "Run call00002?"),
            (f"No {REFUSED}", "! No fruit here"),
            ("", "Run call00002?"),
            ("n", "Heard: Not run: approval was denied"),
        ]:
            chat.enter(typed)
            screen = await chat.shows(shown)
    assert "Held because: It is over \\u202e100 euros" in screen
    log = (await inline("log", rig.session, "--all")).out
    assert "held for approval · It is over" in log and REFUSED not in log


async def test_run_stays_until_its_answer_is_heard_and_never_serves_without_the_hooks(rig):
    shutil.copy(strict_hooks.__file__, rig.workspace)
    ran = await rig.dawam("run", "say Done", "--hooks", "strict_hooks:Slow")
    assert (ran.code, (rig.workspace / "heard").read_text()) == (0, "Done")

    async with await rig.worker(hooks=Strict()):
        await rig.client.ask(rig.session, "Hello")
    refused = await rig.dawam("run", "Again", "--session", rig.session)
    assert (refused.code, "the session has hooks, and this worker has none" in refused.err) == (2, True), refused.err
    assert len(await rig.items("input")) == 1
