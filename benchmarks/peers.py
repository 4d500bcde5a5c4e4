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
FLOOR, DAWAM = "Floor: two no-op activities", "Dawam"
BARE, BARE_BASH = "The bare loop", "The bare loop, with Bash"
RUN, SANDBOXED = "Dawam, with Bash through `dawam run --no-sandbox`", "The same in the sandbox"
PYDANTIC_AI, OPENAI_AGENTS = "pydantic-ai + Temporal", "OpenAI Agents SDK + Temporal"
TEMPORAL_PEERS = {
    PYDANTIC_AI: ("peers", "pydantic_ai_temporal.py"),
    OPENAI_AGENTS: ("openai-agents", "openai_agents_temporal.py"),
}
OURS = {
    FLOOR: (None, "floor.py"),
    BARE: (None, "bare.py", "lookup"),
    DAWAM: (None, "dawam_session.py", "lookup"),
    BARE_BASH: (None, "bare.py", "Bash"),
    RUN: (None, "dawam_run.py", "--no-sandbox"),
    SANDBOXED: (None, "dawam_run.py"),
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
    return [] if options.no_peers else [*TEMPORAL_PEERS, *OTHER_PEERS]


def drive(lab, name, turns, sessions=1):
    return collect(lab, name, *launch(lab, name, turns, [uuid.uuid4().hex for _ in range(sessions)]))


def launch(lab, name, *job, **options):
    requirements, script, *arguments = CONTENDERS[name]
    return start_driver(lab, (python_of(requirements), DRIVERS / script, *arguments), *job, **options)


def start_driver(lab, command, turns, sessions, stream_seconds=0, *, variables=None, **options):
    folder = Path(tempfile.mkdtemp(dir=lab.folder))
    job = {"model_url": lab.model_url, "temporal": lab.server.address, "turns": turns, "sessions": sessions}
    job |= {"stream_seconds": stream_seconds, "timeout": 300, "result": str(folder / "result.json")}
    environment = os.environ | NO_TRACING | {"BENCHMARK_JOB": json.dumps(job), "DAWAM_HOME": str(folder / "home")}
    return lab.spawn(*command, env=environment | (variables or {}), cwd=folder, **options), folder


def collect(lab, name, process, folder):
    if process.wait():
        sys.exit(f"{name} failed:\n{lab.log.read_text()[-3000:]}")
    result = json.loads((folder / "result.json").read_text())
    if result["error"] and name in OURS:
        sys.exit(f"{name} failed: {result['error']}")
    return result


def rounds(lab, options, names, repeated, measure, **work):
    """Each contender's median run, with the figure of every round under `rounds`.

    The rounds take turns, so that a slow minute of the machine falls on all. To save time, those that are not
    `repeated` run only in the middle round.
    """
    runs = {name: [] for name in names}
    for number in range(options.rounds):
        for name in names:
            if name in repeated or number == options.rounds // 2:
                runs[name].append(drive(lab, name, **work))
    return {
        name: sorted(results, key=itemgetter(measure))[len(results) // 2]
        | {"rounds": ", ".join(f"{one[measure]:.0f}" for one in results)}
        for name, results in runs.items()
    }


def turn(lab, options):
    """One session of 100 turns."""
    turns = options.size(100)
    results = rounds(lab, options, [*OURS, *chosen_peers(options)], [*OURS, PYDANTIC_AI], "ms", turns=turns)
    table(
        (f"{turns} turns", "ms a turn", "first ten", "last ten", "stored, MB", "each round"),
        *(
            (name, *(f"{one[key]:.0f}" for key in ("ms", "first10", "last10")), _stored(one), one["rounds"])
            for name, one in results.items()
        ),
    )
    ours, floor = results[DAWAM], results[FLOOR]["ms"]
    verdict("Time a turn, against the floor", ours["ms"] / floor, 1.3)
    verdict("The same with Bash, through `dawam run --no-sandbox`", results[RUN]["ms"] / floor, 2)
    if not options.no_peers:
        best = min(results[name]["ms"] for name in TEMPORAL_PEERS)
        verdict("Time a turn, against the faster Temporal peer", ours["ms"] / best, 0.5)
    verdict("Last ten turns, against the first ten", ours["last10"] / ours["first10"], 1.25)
    for name, how in ((DAWAM, "a Python tool"), (RUN, "Bash"), (SANDBOXED, "Bash in the sandbox")):
        verdict(f"History with {how}, against its content", results[name]["stored"] / (turns * RECORD_BYTES), 3)
    _plot(results, options.plot)


def storage(lab, options):
    """Stored bytes at 100 turns, and at 400, which span rollovers."""
    results = {turns: drive(lab, DAWAM, turns) for turns in map(options.size, (100, 400))}
    table(
        ("Turns", "content, MB", "history, MB", "blob store, MB"),
        *(
            (turns, *(f"{size / 1e6:.2f}" for size in (turns * RECORD_BYTES, one["stored"], one["blobs"])))
            for turns, one in results.items()
        ),
    )
    turns = max(results)
    verdict(f"History of {turns} turns, against its content", results[turns]["stored"] / (turns * RECORD_BYTES), 3)


def crowd(lab, options):
    """50 sessions of 20 turns at once."""
    sessions, names = options.size(50), [FLOOR, BARE, DAWAM, *chosen_peers(options)]
    names = [name for name in names if name != OPENAI_AGENTS]  # It is the slowest in `turn`, and would add 40 s.
    results = rounds(lab, options, names, [DAWAM, PYDANTIC_AI], "turns_per_second", turns=20, sessions=sessions)
    rates = {name: one["turns_per_second"] for name, one in results.items()}
    table(
        (f"{sessions} sessions of 20 turns", "turns a second", "the worker's CPU, ms a turn", "each round"),
        *(
            (name, one["error"] or f"{rates[name]:.0f}", f"{one['cpu'] * 1000 / sessions / 20:.0f}", one["rounds"])
            for name, one in results.items()
        ),
    )
    if not options.no_peers:
        share = rates[DAWAM] / rates[PYDANTIC_AI]
        verdict(f"{sessions} instant sessions, against pydantic-ai on Temporal", share, 1, at_least=True)
    verdict(f"{sessions} instant sessions, against the floor", rates[DAWAM] / rates[FLOOR], 0.7, at_least=True)


def _stored(result):
    blobs = f" + {result['blobs'] / 1e6:.2f} in blobs" if "blobs" in result else ""
    return result["error"] or f"{result['stored'] / 1e6:.2f}{blobs}"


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
