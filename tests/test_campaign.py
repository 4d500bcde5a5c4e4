"""Short forms of the fault campaign of benchmarks/faults.py."""

import re
import sys
from pathlib import Path

import pytest

CAMPAIGN = Path(__file__).parents[1] / "benchmarks" / "faults.py"
FORMS = {
    "every quick kind of fault": "--seed 27 --faults 24 --sessions 3 --every 2 --slow 0.1 "
    "--without abandon,delete,delete-child,full-disk",
    "one long session": "--seed 3 --faults 3 --turns 60 --sessions 1 --every 15 --slow 0 --kinds kill-worker,compact",
    "paused workers": "--seed 30 --faults 8 --sessions 3 --every 6 --kinds short-pause,long-pause,kill-worker,compact",
    "trees and waits": "--seed 2 --faults 12 --sessions 2 --every 8 --slow 0.1 --agents 40 "
    "--kinds kill-worker,compact,terminate-child,terminate-parent,late-result,cancel",
}


@pytest.mark.timeout(240)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
async def test_nothing_is_lost_doubled_or_stuck(rig, form):
    process = await rig.start(sys.executable, CAMPAIGN, *FORMS[form].split()).ended(230)
    assert process.code == 0, process.out + process.err
    assert "kill-worker" in process.out
    assert all(kind in process.out for kind in re.findall(r"\w+-pause", FORMS[form])), process.out
    counts = re.search(r"(\d+) side effects, (\d+) rollovers, (\d+) compactions", process.out).groups()
    assert all(map(int, counts)), process.out
    if form == "trees and waits":
        for name in ("children", "decisions for descendants", "results in time", "results refused", "replies"):
            assert re.search(rf"\b[1-9]\d* {name}(,|$)", process.out, re.MULTILINE), process.out
