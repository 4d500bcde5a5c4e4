"""Logs as ATIF trajectories. tests/cli/test_trajectory.py has Harbor's validator check the same ones."""

import json

import pytest

from dawam.session.context.messages import ToolMessage
from support import trajectories as cases
from support.simulation import Simulation, working
from support.trajectories import translated


def outline(trajectory):
    """After the system prompt."""
    return [(step["source"], step["message"]) for step in trajectory["steps"][1:]]


def results(step):
    return step["observation"]["results"]


def test_steps_follow_what_the_model_saw_so_a_late_result_comes_after_its_placeholder():
    session = cases.late_result()
    trajectory = translated(session)
    prompt, _, calling, _, _, late, _ = trajectory["steps"]
    assert (prompt["source"], prompt["message"]) == ("system", session.state.configuration.system)
    assert outline(trajectory) == [
        ("user", "Do the task"),
        ("agent", ""),
        ("agent", "Waiting."),
        ("user", "Hurry"),
        ("system", "Result of Bash call call00001"),
        ("agent", "Done."),
    ]
    assert [call["arguments"] for call in calling["tool_calls"]] == [{"command": "make"}, {"command": "ls"}]
    sent = {one.call_id: one.text for one in session.last_request.context.messages if isinstance(one, ToolMessage)}
    assert {one["source_call_id"]: one["content"] for one in results(calling)} == sent
    assert results(late) == [{"content": "built\n[exit code 0]", "extra": {"call_id": "call00001"}}]
    assert calling["metrics"] == {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 60, "cost_usd": 0.25}


def test_background_command_has_its_result_and_later_its_exit():
    *_, calling, _, ended = translated(cases.background_exit())["steps"]
    assert results(calling)[0]["content"].startswith("Listening")
    assert (ended["extra"]["kind"], results(ended)[0]["extra"]["call_id"]) == ("exit", "call00001")
    assert results(ended)[0]["content"] == "Crashed\n[exit code 1]"


def test_malformed_arguments_are_kept_as_written_and_a_failure_ends_the_steps():
    *_, calling, failure = translated(cases.malformed_calls())["steps"]
    wrapped = [{"invalid_arguments": written} for written in cases.MALFORMED]
    assert [call["arguments"] for call in calling["tool_calls"]] == [*wrapped, {}]
    assert [one["extra"] for one in results(calling)] == [{"is_error": True}] * 5
    assert failure["extra"]["state"] == "failed" and "the key is wrong" in failure["message"]


def test_held_call_shows_its_wait_and_the_approvers_change_and_a_queued_input_comes_once():
    session = cases.held_call()
    trajectory = translated(session)
    calling = trajectory["steps"][2]
    assert results(calling)[0]["content"] == session.requests[1].results["call00001"]
    (call,) = calling["tool_calls"]
    assert call["arguments"] == {"command": "rm -r /"}
    assert call["extra"] == {"approved_arguments": {"command": "rm -r build"}}
    assert outline(trajectory)[-3:] == [("agent", "Removed."), ("user", "As another"), ("agent", "Hello.")]
    assert outline(trajectory).count(("user", "As another")) == 1


def test_compaction_is_a_step_of_its_own_that_drops_no_other_and_counts_in_the_totals():
    trajectory = translated(cases.compaction())
    *before, compacted, _, _ = trajectory["steps"]
    assert before == translated(cases.late_result())["steps"]
    assert compacted["extra"]["context_management"] == {"type": "compaction", "boundary": "replace"}
    assert results(compacted) == [{"content": "It was built."}]
    assert trajectory["final_metrics"]["total_prompt_tokens"] == 500
    assert "total_cost_usd" not in trajectory["final_metrics"], "the summary had no price"


def test_fork_in_place_leaves_out_the_abandoned_branch_but_not_its_cost():
    trajectory = translated(cases.fork_in_place())
    assert [source for source, _ in outline(trajectory)] == ["user", "agent", "system"]
    assert ["Outcome unknown" in one["content"] for one in results(trajectory["steps"][2])] == [True, True]
    assert trajectory["final_metrics"]["total_cost_usd"] == 0.75


def test_steps_from_another_session_are_marked_as_copied_and_cost_nothing():
    trajectory = translated(cases.fork_beside())
    copied = [step for step in trajectory["steps"] if step.get("is_copied_context")]
    assert copied == trajectory["steps"][:7]
    assert [step["message"] for step in trajectory["steps"] if "metrics" in step] == ["Again."]
    assert trajectory["final_metrics"]["total_cost_usd"] == 0.25


def test_image_is_referred_to_only_if_it_has_a_folder():
    assert results(translated(cases.images())["steps"][2])[0]["content"] == "a.png: 1x1"
    assert results(translated(cases.images(), "shots")["steps"][2])[0]["content"] == [
        {"type": "text", "text": "a.png: 1x1"},
        {"type": "image", "source": {"media_type": "image/png", "path": "shots/a.png"}},
    ]


def test_each_subagent_is_inside_its_parent_and_its_call_refers_to_it():
    root = translated(cases.nested_agents())
    (child,) = root["subagent_trajectories"]
    (grandchild,) = child["subagent_trajectories"]
    for parent, below in ((root, child), (child, grandchild)):
        (reference,) = results(parent["steps"][2])[0]["subagent_trajectory_ref"]
        assert reference["trajectory_id"] == below["trajectory_id"] == f"{parent['session_id']}/call00001"
    assert outline(grandchild) == [("user", "Inner"), ("agent", "Inner done")]
    assert [one["final_metrics"]["total_cost_usd"] for one in (root, child, grandchild)] == [1.5, 0.75, 0.25]


def test_removed_subagent_leaves_no_reference():
    assert "subagent_trajector" not in json.dumps(translated(cases.nested_agents()["root"]))


def test_running_call_has_no_result_and_a_session_with_no_input_has_no_trajectory():
    session = working()
    session.model_calls("make")
    assert "observation" not in translated(session)["steps"][-1]
    assert translated(Simulation()) is None


@pytest.mark.parametrize("case", [cases.held_call, cases.compaction, cases.fork_beside, cases.nested_agents])
def test_context_is_left_out(case):
    made = case()
    session = made["root"] if isinstance(made, dict) else made
    assert any(cases.SECRET.encode() in item.to_json() for item in session.log)
    assert cases.SECRET not in json.dumps(translated(made))
