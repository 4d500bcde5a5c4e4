"""Sessions that an earlier release left open go on to their answers, in the runs that they were in.

The archive has what a user of the embedded server has on disk: its database, the blob store and the claims. Every
timer in it is long overdue, so a session may take a heartbeat turn that it would not have taken at the time.

If a later Temporal server cannot open this database, it cannot open users' databases either. Keep that server out of
Dawam's requirements, or have Dawam migrate the database, and leave the archive as it is.
"""

from pathlib import Path

import pytest
from stored.replaying import archives, release_of
from stored.restoring import restored

from dawam import Answer

ANSWERS = {"open-request": "re: In a request", "open-queued": "re: Queued", "open-unread": "re: Unread"}
FIRST, *LATER = archives("left-open")


@pytest.mark.slow
@pytest.mark.parametrize(
    "archive", [FIRST, *(pytest.param(one, marks=pytest.mark.slow) for one in LATER)], ids=release_of
)
async def test_open_sessions_go_on_in_the_same_run(rig, archive):
    for name in ("ended", "killed"):
        (Path.home() / f"{name}.go").touch()  # A command that was wrongly run again would end, and leave its mark.
    # These commands write in home, which a sandbox hides. Nor can one be had in /tmp, the first release's workspace.
    rig.setenv(DAWAM_SANDBOX=0)

    async with restored(rig, archive) as sessions:
        client, workspace = rig.client, "/tmp" if archive == FIRST else rig.workspace
        async with await rig.worker(task_queue="stored", workspace=workspace):
            (held,) = (await client.status("open-approval")).pending_approvals
            await client.approve("open-approval", held.call_id)
            assert (await client.wait("open-approval", "task")).text.startswith("re: approved-done")
            for session, text in ANSWERS.items():
                assert await client.wait(session, "task") == Answer(state="answered", text=text)
            assert (await client.wait("open-queued", "ahead")).text == "re: Ahead in the queue"
            assert (await client.wait("open-command", "task")).state == "answered"
            for session in sessions:
                assert await client.ask(session, "Now") == Answer(state="answered", text="re: Now")
                assert rig.provider.requests[-1].user_texts[0] == "First"
                await client.stop(session)

        ended, killed = sorted(await rig.items("result", "open-command"), key=lambda result: result.call_id)
        assert "ended-done" in ended.text and "Outcome unknown" in killed.text
        assert {path.name: path.read_text() for path in Path.home().glob("*.ran")} == {"approved.ran": "x\n"}
