"""Dawam, the engine's floor and the peers at the same work, on the same server."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from operator import itemgetter
from pathlib import Path
from statistics import median

import platformdirs
from drivers.work import RECORD_BYTES
from lab import HERE, table, verdict

DRIVERS = HERE / "drivers"
FLOOR, DAWAM, BASH = "Floor: two no-op activities", "Dawam", "Dawam, with Bash"
MARKERS, BARE = "Floor, with an empty marker before each", "A bare loop that keeps the same promises"
RUN, WATCHED = "Dawam, with Bash through `dawam run`", "Dawam, watched from the worker's process"
PYDANTIC_AI = "pydantic-ai + Temporal"
TEMPORAL_PEERS = {
    PYDANTIC_AI: ("peers", "pydantic_ai_temporal.py"),
    "pydantic-ai + Temporal, continue-as-new": ("peers", "pydantic_ai_temporal.py", "continue-as-new"),
    "OpenAI Agents SDK + Temporal": ("openai-agents", "openai_agents_temporal.py"),
}
OURS = {
    FLOOR: (None, "floor.py"),
    MARKERS: (None, "floor.py", "markers"),
    BARE: (None, "bare.py"),
    DAWAM: (None, "dawam_session.py", "lookup"),
    BASH: (None, "dawam_session.py", "Bash"),
    RUN: (None, "dawam_run.py"),
}
OTHER_PEERS = {
    "LangGraph + SQLite": ("peers", "langgraph_sqlite.py"),
    "pydantic-ai + DBOS": ("peers", "pydantic_ai_dbos.py"),
}
PYDANTIC_AI_STREAMING = "pydantic-ai + Temporal, streaming"
STREAMING_PEERS = {
    PYDANTIC_AI_STREAMING: ("peers", "pydantic_ai_temporal.py", "streaming"),
    "OpenAI Agents SDK + Temporal, streaming": ("openai-agents", "openai_agents_temporal.py", "streaming"),
}
CONTENDERS = OURS | TEMPORAL_PEERS | STREAMING_PEERS | OTHER_PEERS
CONTENDERS[WATCHED] = (None, "dawam_session.py", "lookup", "watched")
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


def chosen_peers(options):
    return [] if options.no_peers else [*TEMPORAL_PEERS, *([] if options.temporal_only else OTHER_PEERS)]


def drive(lab, name, turns, sessions=1):
    return collect(lab, name, *launch(lab, name, turns, [uuid.uuid4().hex for _ in range(sessions)]))


def launch(lab, name, turns, sessions, stream_seconds=0, *, python=None, variables=None, **options):
    requirements, script, *arguments = CONTENDERS[name]
    folder = Path(tempfile.mkdtemp(dir=lab.folder))
    job = {"model_url": lab.model_url, "temporal": lab.server.address, "turns": turns, "sessions": sessions}
    job |= {"stream_seconds": stream_seconds, "timeout": 300, "result": str(folder / "result.json")}
    environment = os.environ | NO_TRACING | {"BENCHMARK_JOB": json.dumps(job), "DAWAM_HOME": str(folder / "home")}
    command = python or python_of(requirements), DRIVERS / script, *arguments
    return lab.spawn(*command, env=environment | (variables or {}), **{"cwd": folder} | options), folder


def collect(lab, name, process, folder):
    if process.wait():
        sys.exit(f"{name} failed:\n{lab.log.read_text()[-3000:]}")
    result = json.loads((folder / "result.json").read_text())
    if result["error"] and name in OURS:
        sys.exit(f"{name} failed: {result['error']}")
    return result


def rounds(lab, options, names, measure="ms", **work):
    """Each contender's median run. The rounds take turns, so that a slow minute of the machine falls on all.

    To save time, the peers other than pydantic-ai on Temporal run only once.
    """
    runs = {name: [] for name in names}
    for number in range(options.rounds):
        for name in names:
            if not number or name in (*OURS, PYDANTIC_AI):
                runs[name].append(drive(lab, name, **work))
    for name, results in runs.items():
        print(f"{name}: {', '.join(f'{one[measure]:.1f}' for one in results)}", file=sys.stderr)
    return {name: sorted(results, key=itemgetter(measure))[len(results) // 2] for name, results in runs.items()}


def turn(lab, options):
    """One session of 100 turns."""
    results = rounds(lab, options, [*OURS, *chosen_peers(options)], turns=100)
    table(
        ("100 turns", "ms a turn", "first ten", "last ten", "stored, MB"),
        *(
            (name, *(f"{one[key]:.0f}" for key in ("ms", "first10", "last10")), one["error"] or _stored(one))
            for name, one in results.items()
        ),
    )
    ours, floor = results[DAWAM], results[FLOOR]["ms"]
    verdict("time a turn / floor", ours["ms"] / floor, 1.3)
    verdict("with Bash through `dawam run` / floor", results[RUN]["ms"] / floor, 2)
    if not options.no_peers:
        best = min(results[name]["ms"] for name in TEMPORAL_PEERS)
        verdict("time a turn / faster Temporal peer", ours["ms"] / best, 0.5)
    verdict("last ten / first ten", ours["last10"] / ours["first10"], 1.25)
    verdict("history / content", ours["stored"] / (100 * RECORD_BYTES), 3)
    verdict(
        "history / content, with Bash", max(results[name]["stored"] for name in (BASH, RUN)) / (100 * RECORD_BYTES), 3
    )
    _plot(results, options.plot)


def storage(lab, options):
    """Stored bytes at 100 turns, and at 400, which span rollovers."""
    results = {turns: drive(lab, DAWAM, turns) for turns in (100, 400)}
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
    names = [FLOOR, BARE, DAWAM, *(name for name in chosen_peers(options) if "continue" not in name)]
    results = rounds(lab, options, names, "turns_per_second", turns=20, sessions=50)
    rates = {name: one["turns_per_second"] for name, one in results.items()}
    table(
        ("50 sessions of 20 turns", "turns a second"),
        *((name, f"{rate:.0f} {results[name]['error'] or ''}".strip()) for name, rate in rates.items()),
    )
    verdict("turns a second / floor", rates[DAWAM] / rates[FLOOR], 0.7, at_least=True)
    if not options.no_peers:
        verdict("turns a second / pydantic-ai's on Temporal", rates[DAWAM] / rates[PYDANTIC_AI], 1, at_least=True)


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
