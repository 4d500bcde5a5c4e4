"""The first release kept a session's sandbox only in the hosting record of the machine that served it."""

import pytest

from dawam import Settings
from dawam.local.hosting import Hosting, local_file
from support.durable import echo
from support.sandbox import needs_sandbox


@needs_sandbox
@pytest.mark.slow
@pytest.mark.parametrize("has_network", [False, True])
async def test_copies_keep_a_sandbox_that_only_the_hosting_record_has(rig, has_network):
    rig.provider.script, connection = echo, rig.client._connection
    early, late = rig.folder / "early.zip", rig.folder / "late.zip"
    old_fork, *copies = [f"{rig.session}-{name}" for name in ("old", "early", "late", "fork", "fork-of-old", "lifted")]
    async with await rig.worker(sandbox=False):
        await rig.client.ask(rig.session, "One")
        await rig.client.stop(rig.session)
        point = (await rig.items("answer"))[0].seq
        # The first release's forks and exports had nothing of the sandbox either.
        await rig.client.fork(rig.session, point, new=old_fork)
        await rig.client.export(rig.session, early)
        settings = {"sandbox": True} | ({"sandbox_network": True} if has_network else {})
        Hosting(session=rig.session, workspace=str(rig.workspace), folder="/", settings=settings).save(
            connection.config
        )

        await rig.client.restore(early, session=copies[0])
        await rig.client.export(rig.session, late)
        await rig.client.fork(rig.session, point, new=copies[2])
        await rig.client.fork(old_fork, point, new=copies[3])
        await rig.client.fork(rig.session, point, new=copies[4], settings=Settings(sandbox=False))
        local_file(connection.config, rig.session, "json").unlink()
        await rig.client.restore(late, session=copies[1])

        for copy in copies[:4]:
            assert "exit code" in (await rig.client.ask(copy, "$ touch ../made")).text
            kept = (await rig.items("settings", copy))[-1].configuration.settings
            assert (kept.sandbox, kept.sandbox_network) == (True, False)
        assert not (rig.folder / "made").exists()
        await rig.client.ask(copies[4], "$ touch ../made")
        assert (rig.folder / "made").exists()
