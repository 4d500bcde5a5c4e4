"""A setting is declared once, and all else follows from its field."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from dawam.frontends.cli.main import app

ROOT = Path(__file__).parents[2]

OF_SESSION = """
    max_pause: Annotated[float | None, Seconds(), Flag("DURATION"), ProcessDefault(60)] = Field(
        None, gt=0, description="The longest wait"
    )
"""
OF_PROCESS = """
    lanes: Annotated[int, Flag("N", SERVING_COMMANDS)] = Field(4, ge=1, description="How many at once")
"""
PROBE = """
import json, runpy, typer.main
from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.main import app
from dawam.config import Config

run = typer.main.get_command(app).commands["run"]
context = run.make_context("run", ["--max-pause", "2m", "--lanes", "7"])
flags = Flags({name: context.params[name] for name in ("max_pause", "lanes")})
runpy.run_path("dawam/.ci/schemas.py")
print(json.dumps({
    "help": " ".join(run.get_help(context).split()),
    "flags": [flags.settings(), flags.worker_settings()],
    "loaded": [Config.load().session_defaults(only_chosen=True), Config.load().lanes],
}))
"""


def python(folder, *arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("DAWAM_")}
    env |= {"DAWAM_HOME": str(folder), "PYTHONPATH": str(folder), **variables}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_one_new_field_gives_a_flag_a_variable_a_key_a_schema_and_a_row(tmp_path):
    copy = tmp_path / "dawam"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "tests", "build"))
    with (copy / "session/settings/fields.py").open("a") as file:
        file.write(OF_SESSION)
    source = (copy / "config.py").read_text()
    (copy / "config.py").write_text(source.replace("\n    rollover_events:", f"{OF_PROCESS}    rollover_events:"))
    (tmp_path / "config.toml").write_text("lanes = 9")

    check = python(tmp_path, "dawam/.ci/schemas.py", "--check")
    assert (check.returncode, "settings.json" in check.stderr, "settings.md" in check.stderr) == (1, True, True)
    probe = python(tmp_path, "-c", PROBE, DAWAM_MAX_PAUSE="1h")
    assert probe.returncode == 0, probe.stderr
    seen = json.loads(probe.stdout)
    assert "--max-pause DURATION The longest wait. Units may be given, as in 30m. [default: 1m]" in seen["help"]
    assert seen["flags"] == [{"max_pause": 120}, {"lanes": 7}]
    assert seen["loaded"] == [{"max_pause": 3600}, 9]
    page = (copy / "docs/settings.md").read_text()
    assert "| `max_pause` | `--max-pause` | `DAWAM_MAX_PAUSE` | `1m` | The longest wait |" in page
    assert "| `lanes` | `--lanes` | `DAWAM_LANES` | `4` | How many at once |" in page
    assert "max_pause" in json.loads((copy / "docs/schemas/settings.json").read_text())["properties"]


MODEL = "-m --model --system-prompt --effort --context-window --max-turns --expose --workspace"
SERVING = f"""{MODEL} --retry-for --ask --deny --tools --mcp-config --sandbox --no-sandbox --sandbox-network
    --no-sandbox-network --task-queue --operations-queue"""
CHAT = f"{SERVING} -s --session -c --continue --max-time --max-tokens --max-cost"
RELEASED = {
    "run": f"{CHAT} --input-id -d --detach --json --output-schema",
    "chat": CHAT,
    "worker": f"{SERVING} --role",
    "fork": f"{MODEL} --at --as",
}


@pytest.mark.parametrize("name", RELEASED)
def test_each_released_flag_is_still_on_its_command(name):
    command = typer.main.get_command(app).commands[name]
    options = command.get_params(command.make_context(name, [], resilient_parsing=True))
    assert set(RELEASED[name].split()) <= {flag for one in options for flag in (*one.opts, *one.secondary_opts)}


def test_help_imports_neither_pydantic_nor_temporal(tmp_path):
    ran = python(tmp_path, "-X", "importtime", "-m", "dawam", "--help")
    assert (ran.returncode, "typer" in ran.stderr) == (0, True)
    assert [name for name in ("pydantic", "temporalio") if name in ran.stderr] == []
