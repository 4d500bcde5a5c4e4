"""`dawam ls`: telling sessions apart, and finding the failed and the costliest."""

import pytest
from rich.cells import cell_len

from support.tickets import PRICES, open_tickets


@pytest.mark.slow
async def test_ls_shows_titles_and_failures_sorts_and_fits_a_terminal(rig, inline, monkeypatch):
    async def rows(*flags):
        return (await inline("ls", "--label", f"test={rig.session}", *flags)).out.splitlines()

    rig.setenv(DAWAM_PRICES=PRICES)
    async with await rig.worker():
        await open_tickets(rig)
        _, broken = await rows("--failed")
        assert broken.split()[:2] == [f"{rig.session}-broken", "failed"] and broken.endswith("break on the invoice")
        _, dear = await rows("--order", "cost", "--limit", 1)
        assert dear.endswith("think about the accounts")

        monkeypatch.setattr("sys.stdout.isatty", lambda: True)
        rig.setenv(COLUMNS=(width := len(rig.session) + 36))
        narrow = await rows()
    assert narrow[0].split() == ["SESSION", "STATE", "TITLE"]
    assert max(map(cell_len, narrow)) == width
    assert narrow[1].startswith(f"{rig.session}-newest ") and "say 请帮我" in narrow[1] and narrow[1].endswith("…")
