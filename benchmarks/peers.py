"""Dawam, the engine's floor and the peers at the same work, on the same server."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import platformdirs
from drivers.work import RECORD_BYTES
from lab import HERE, table, verdict

DRIVERS = HERE / "drivers"
FLOOR, DAWAM, BASH = "Floor: two no-op activities", "Dawam", "Dawam, with Bash"
TEMPORAL_PEERS = {
    "pydantic-ai + Temporal": ("peers", "pydantic_ai_temporal.py"),
    "pydantic-ai + Temporal, continue-as-new": ("peers", "pydantic_ai_temporal.py", "continue-as-new"),
    "OpenAI Agents SDK + Temporal": ("openai-agents", "openai_agents_temporal.py"),
}
OURS = {
    FLOOR: (None, "floor.py"),
    DAWAM: (None, "dawam_session.py", "lookup"),
    BASH: (None, "dawam_session.py", "Bash"),
}
CONTENDERS = OURS | TEMPORAL_PEERS
CONTENDERS["LangGraph + SQLite"] = ("peers", "langgraph_sqlite.py")
CONTENDERS["pydantic-ai + DBOS"] = ("peers", "pydantic_ai_dbos.py")
NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "PYDANTIC_AI_NO_BANNER": "1"}


def python_of(requirements):
    """The peers get environments of their own, kept in the user's cache."""
    if requirements is None:
        return sys.executable
    folder, pins = platformdirs.user_cache_path("dawam") / "benchmarks" / requirements, DRIVERS / f"{requirements}.txt"
    installed = folder / "installed.txt"
    if not installed.exists() or installed.read_text() != pins.read_text():
        print(f"Installing {pins.name} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "-r", pins], check=True)
        installed.write_text(pins.read_text())
    return folder / "bin/python"


def drive(lab, name, turns, sessions=1):
    requirements, script, *arguments = CONTENDERS[name]
    folder = Path(tempfile.mkdtemp(dir=lab.folder))
    job = {"model_url": lab.model_url, "temporal": lab.server.address, "turns": turns, "sessions": sessions}
    job |= {"timeout": 300, "result": str(folder / "result.json")}
    environment = os.environ | NO_TRACING | {"BENCHMARK_JOB": json.dumps(job), "DAWAM_HOME": str(folder / "home")}
    if lab.spawn(python_of(requirements), DRIVERS / script, *arguments, cwd=folder, env=environment).wait():
        sys.exit(f"{name} failed:\n{lab.log.read_text()[-3000:]}")
    result = json.loads((folder / "result.json").read_text())
    if result["error"] and name in OURS:
        sys.exit(f"{name} failed: {result['error']}")
    return result


def rounds(lab, options, names):
    """Each contender's median run. The rounds take turns, so that a slow minute of the machine falls on all."""
    runs = {name: [] for name in names}
    for _ in range(options.rounds):
        for name in names:
            runs[name].append(drive(lab, name, turns=100))
    return {name: sorted(results, key=lambda result: result["ms"])[len(results) // 2] for name, results in runs.items()}


def turn(lab, options):
    """One session of 100 turns."""
    results = rounds(lab, options, OURS if options.no_peers else CONTENDERS)
    table(
        ("100 turns", "ms a turn", "first ten", "last ten", "stored, MB"),
        *(
            (name, *(f"{one[key]:.0f}" for key in ("ms", "first10", "last10")), one["error"] or _stored(one))
            for name, one in results.items()
        ),
    )
    ours, floor = results[DAWAM], results[FLOOR]["ms"]
    verdict("time a turn / floor", ours["ms"] / floor, 1.5)
    verdict("with Bash / floor", results[BASH]["ms"] / floor, 2)
    if not options.no_peers:
        best = min(results[name]["ms"] for name in TEMPORAL_PEERS)
        verdict("time a turn / faster Temporal peer", ours["ms"] / best, 0.5)
    verdict("last ten / first ten", ours["last10"] / ours["first10"], 1.25)
    verdict("history / content", ours["stored"] / (100 * RECORD_BYTES), 3)
    _plot(results, options.plot)


def storage(lab, options):
    """Stored bytes at 100 and 1,000 turns."""
    results = {turns: drive(lab, DAWAM, turns) for turns in (100, 1000)}
    table(
        ("Turns", "content, MB", "history, MB", "blob store, MB"),
        *(
            (turns, *(f"{size / 1e6:.2f}" for size in (turns * RECORD_BYTES, one["stored"], one["blobs"])))
            for turns, one in results.items()
        ),
    )
    for turns, one in results.items():
        verdict(f"history / content at {turns}", one["stored"] / (turns * RECORD_BYTES), 3)


def crowd(lab, options):
    """50 sessions of 20 turns at once."""
    names = [FLOOR, DAWAM] if options.no_peers else [name for name in CONTENDERS if "continue" not in name]
    results = {name: drive(lab, name, turns=20, sessions=50) for name in names}
    rates = {name: one["turns_per_second"] for name, one in results.items()}
    table(
        ("50 sessions of 20 turns", "turns a second"),
        *((name, f"{rate:.0f} {results[name]['error'] or ''}".strip()) for name, rate in rates.items()),
    )
    verdict("turns a second / floor", rates[DAWAM] / rates[FLOOR], 0.7, at_least=True)
    if not options.no_peers:
        best = max(rate for name, rate in rates.items() if name in TEMPORAL_PEERS)
        verdict("turns a second / faster Temporal peer", rates[DAWAM] / best, 1, at_least=True)


def _stored(result):
    return f"{result['stored'] / 1e6:.2f}" + (f" + {result['blobs'] / 1e6:.2f} in blobs" if "blobs" in result else "")


def _plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        gaps = result["gaps"]
        smooth = [median(gaps[max(turn - 4, 0) : turn + 5]) for turn in range(len(gaps))]
        axes.plot(
            range(1, len(gaps) + 1), smooth, ":" if name == FLOOR else "-", label=name, lw=2.5 if name == DAWAM else 1.2
        )
    axes.set(
        xlabel="turn", ylabel="ms a turn (median of nine)", ylim=0, title="A model with no think time, 4 KB a turn"
    )
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)
    print(f"Plot: {path}")
