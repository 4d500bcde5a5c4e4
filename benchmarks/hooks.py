"""What each hook adds to an input, and that a worker with none pays nothing for them."""

import json
import subprocess
import sys
import uuid

from drivers.work import PAUSE
from lab import table, verdict
from meter import Meter
from peers import DRIVERS, collect, start_driver

from support.upgrade import unpack_release

BEFORE_HOOKS = "3041041"
"""The last commit that had no hooks."""
HOOKS = ("on_input", "instructions", "around_request", "before_call", "after_call", "on_event")
INPUTS = 20
OLD, NONE = f"Commit {BEFORE_HOOKS}, before hooks", "No hooks"


def hooks(lab, options):
    """The hooks do nothing and the model takes no time, so what is left is Dawam's own cost."""
    inputs, mcp = options.size(INPUTS), {"DAWAM_MCP_CONFIG": _start_mcp_server(lab)}
    old = unpack_release(lab.folder / "old", BEFORE_HOOKS) or sys.exit(f"This checkout lacks commit {BEFORE_HOOKS}")
    workers = {
        OLD: (["lookup"], {"PYTHONPATH": str(old)}),
        NONE: (["lookup"], {}),
        **{f"`{hook}`": (["lookup", hook], {}) for hook in HOOKS},
        "Those six together": (["lookup", *HOOKS], {}),
        "No hooks, and the tool on an MCP server": (["mcp__records__lookup"], mcp),
        "`mcp_headers`": (["mcp__records__lookup", "mcp_headers"], mcp),
    }
    costs, rows = {}, []
    for name, (arguments, variables) in workers.items():
        cost, result = _measure(lab, name, inputs, arguments, variables)
        costs[name] = cost
        counts = (f"{count / inputs:.1f}" for count in (cost.requests.total(), _unpolled(cost), cost.actions.total()))
        cpus = (f"{seconds * 1000 / inputs:.0f}" for seconds in (cost.process_cpu, cost.server_cpu))
        rows.append(
            (name, *counts, f"{result['stored'] / inputs / 1000:.1f}", *cpus, f"{result['seconds'] * 1000:.0f}")
        )
    heads = "requests", "polls aside", "billed actions", "history, KB", "worker's CPU, ms", "server's", "time, ms"
    table(("An input of two turns and a call", *heads), *rows)
    table(
        ("An input", "requests by kind", "billed actions by kind"),
        *((name, _kinds(cost.requests, inputs), _kinds(cost.actions, inputs)) for name, cost in costs.items()),
    )
    # A worker also makes a few requests a minute on its own, and one more of those is no cost of an input.
    more = round((_unpolled(costs[NONE]) - _unpolled(costs[OLD])) / inputs)
    verdict("An input with no hooks: requests more than before hooks, polls aside", more, 0)


def _measure(lab, name, inputs, arguments, variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = sys.executable, DRIVERS / "hooked.py", *arguments
    process, folder = start_driver(lab, command, inputs, [uuid.uuid4().hex], variables=variables, **pipes)
    meter, readings = Meter(lab, process), []
    for _ in ("before", "after"):
        if f"{PAUSE}\n".encode() not in process.stdout:
            sys.exit(f"{name} failed:\n{lab.log.read_text()[-3000:]}")
        readings.append(meter.read())
        process.stdin.write(b"\n")
        process.stdin.flush()
    return readings[1] - readings[0], collect(lab, name, process, folder)


def _unpolled(cost):
    return sum(count for kind, count in cost.requests.items() if not kind.startswith("Poll"))


def _kinds(counts, inputs):
    return ", ".join(f"{kind} {count / inputs:.2f}" for kind, count in sorted(counts.items()))


def _start_mcp_server(lab):
    server = lab.spawn(sys.executable, DRIVERS / "mcp_records.py", stdout=subprocess.PIPE)
    entry = {"url": f"http://127.0.0.1:{int(server.stdout.readline())}/mcp"}
    (path := lab.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"records": entry}}))
    return str(path)
