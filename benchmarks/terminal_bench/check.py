"""Run the adapter through Harbor with no key and no Docker: on task/, in a local environment, with a scripted model.

It needs Linux, bubblewrap and the network, since each of its two trials installs Dawam as in a container.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from run import HARBOR, HERE, ROOT

sys.path.append(str(ROOT / "tests"))
from support.provider import Call, Fail, Provider, Say, bash

SERVICE = "mkfifo in out; while :; do line=$(tr a-z A-Z <in); echo $line >out; done"
SUBAGENT_TASK = "Write the sum"


def solving():
    """The provider refuses once, a subagent's answer comes late, and a service has to outlive the answer."""
    refusals = [Fail(429, "Slow down")]

    def script(seen):
        if refusals:
            return refusals.pop()
        if seen.user_texts[0] == SUBAGENT_TASK:
            return Say("Written") if seen.turn else Say(calls=[bash("seq 100 | awk '{s+=$1} END {print s}' >sum.txt")])
        if not seen.turn:
            calls = [Call("Agent", {"task": SUBAGENT_TASK}), bash("sleep 8; echo late"), bash(SERVICE, background=True)]
            return Say(calls=calls, pieces=["On ", "it."], delay=1)
        return Say("Done, or waiting.")

    return script


def trial(folder, script, *arguments):
    """Harbor's result, and the trajectory."""
    with Provider(script) as provider:
        ended = subprocess.run(
            [
                *(sys.executable, HERE / "run.py", "--model", "anthropic:claude-sonnet-4-6", "--path", HERE / "task"),
                *("--env", "local_environment:Local", "--jobs-dir", folder / "jobs", "--yes", "--quiet", *arguments),
            ],
            env=os.environ | provider.env | {"HOME": str(folder), "XDG_CONFIG_HOME": str(folder / ".config")},
        )
    assert ended.returncode == 0 and not provider.refused, provider.refused
    (file,) = folder.glob("jobs/*/*/result.json")
    result, trajectory = json.loads(file.read_text()), file.parent / "agent/trajectory.json"
    assert trajectory.exists(), result["exception_info"]
    subprocess.run([HARBOR / "bin/python", "-m", "harbor.utils.trajectory_validator", trajectory], check=True)
    assert provider.requests[0].user_texts[0].strip() == (HERE / "task/instruction.md").read_text().strip()
    for kept in (folder / "jobs").rglob("*"):
        assert not kept.is_file() or provider.key.encode() not in kept.read_bytes(), f"{kept} holds the key"
    # Harbor makes an id for the installation before it sends its first event.
    assert not list(folder.rglob("*telemetry*")), "Harbor's telemetry is on"
    return result, json.loads(trajectory.read_text())


def solved(folder):
    result, trajectory = trial(folder, solving(), "--agent-env", "DAWAM_EXPOSE=Bash,Agent", "--effort", "low")
    assert not result["exception_info"], result["exception_info"]
    assert result["verifier_result"]["rewards"] == {"reward": 1}
    assert result["agent_info"]["version"] == trajectory["agent"]["version"]
    assert result["agent_result"]["n_input_tokens"] == trajectory["final_metrics"]["total_prompt_tokens"] > 0
    assert result["agent_result"]["cost_usd"] > 0
    assert trajectory["steps"][-1]["reasoning_effort"] == "low"
    assert "Result of Bash call call00002" in [step["message"] for step in trajectory["steps"]]
    assert trajectory["subagent_trajectories"][0]["steps"][-1]["message"] == "Written"


def out_of_time(folder):
    """The service would earn the reward, if the work went on during the task's tests."""
    script = [Say(calls=[bash(f"echo 5050 >sum.txt; echo started; {SERVICE}")])]
    result, trajectory = trial(folder, script, "--agent-timeout-multiplier", "0.1")
    assert result["exception_info"]["exception_type"] == "AgentTimeoutError", result["exception_info"]
    assert result["verifier_result"]["rewards"] == {"reward": 0}
    assert "started" in trajectory["steps"][2]["observation"]["results"][0]["content"]
    assert result["agent_result"]["n_output_tokens"] > 0


if __name__ == "__main__":
    for case in (solved, out_of_time):
        with tempfile.TemporaryDirectory(prefix="dawam-check-") as folder:
            case(Path(folder))
        print(f"{case.__name__}: passed", flush=True)
