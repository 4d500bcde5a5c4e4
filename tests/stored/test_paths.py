"""The stored scenes take the workflow down each of its paths, and every release replays them."""

import re
import shutil

import pytest
from stored.facts import facts_of
from stored.replaying import REGISTRIES, REGISTRY_CASES, archives, release_of, replayer, runs, scene_of
from temporalio.worker import UnsandboxedWorkflowRunner

ARCHIVES = archives()

PATHS = {
    "approvals": """
        item: call with arguments; item: control with allow; item: accepted with after_answers; tool: Edit; tool: Write
        item: deploy; item: input with images
    """,
    "background": """
        item: background; item: exit; tool: BashInput; tool: BashOutput; run: continues with background
        Operate to cancel: completed; control: stop-when-idle
    """,
    "calls": """
        control: approve; control: deny; control: cancel; refused: approve; refused: deny; refused: cancel
        item: call with held; item: call with error; tool: Cancel; item: cancelling; item: operation, cancelled
        Operate: completed; Operate to cancel: completed
        timer fired: wait for quick calls; timer canceled: wait for quick calls
    """,
    "compactions": """
        item: turn, control; item: turn, overflow; item: turn, usage; item: compaction with open_calls
        item: aborted, overflow; item: aborted, error; refused: compact
    """,
    "deaths": "Operate: heartbeat timeout; Operate at a host: heartbeat timeout; item: operation, completed",
    "deliveries": """
        control: interrupt; control: continue; control: settings; control: stop-when-idle; Ask: cancelled
        item: input, queue; item: dequeued; item: input, interrupt; item: crash
        item: answer, rejected; item: answer, stopped
    """,
    "endings": "run: canceled; run: terminated; item: note, gap",
    "exported-tree": "child: completed; item: bounds with parent",
    "fallbacks": "item: recovery, fallback; item: note, cut-off; item: note, empty; item: note, repeat",
    "flood": "run: continues with turn",
    "forgetful": "local: Screen, seen; nothing recorded for the signal input",
    "forks": """
        Rewind: completed; Rewind: BlobError; refused: fork; item: fork with open_calls
        run: continues open, with pending inputs; run: sets a memo
    """,
    "handovers": "Operate: Handover; Operate: heartbeat timeout; Ask: retried",
    "heartbeat": "item: note, heartbeat; timer fired: heartbeat or time budget",
    "large": "local: Screen, blob; local: Screen, error; local: Register",
    "large-calls": "timer fired: pace large calls",
    "later-forms": """
        rejected: with-settings; rejected: with-overrides; rejected: continue-with-settings
        rejected: continue-with-overrides; rejected: settings-in-continue; rejected: result; rejected: list
        rejected: to-closed; nothing recorded for the signal input
    """,
    "left-open": "item: call with held; item: input, queue",
    "left-sandboxed": "setting: sandbox; item: call with held",
    "left-waiting": """
        child: started; wait: agent; wait: question; wait: timer; Update ask: unfinished; item: background
        item: call with held; tool: Edit; overrides: approvals; overrides: context
    """,
    "limits": """
        item: answer, limit; item: answer, failed; item: note, correction
        timer fired: heartbeat or time budget; nothing recorded for a timer
    """,
    "malformed": """
        rejected: same; rejected: field; rejected: unknown; rejected: no id; rejected: closed; refused: approve
        nothing recorded for the signal input; nothing recorded for the signal another-name
    """,
    "malformed-rollover": "run: continues with malformed",
    "manager-errors": """
        Operate: OperationManagerError; item: operation, lost
        timer fired: retry the operation manager; timer canceled: retry the operation manager
    """,
    "moves": "control: move; run: continues on another queue; run: continues closed, with pending inputs",
    "openings": "item: answer, failed; Open: BlobError; run: failed",
    "other-host": "Operate: gave nothing; Locate: completed; reassigned: running",
    "overrides": """
        overrides: approvals; overrides: context; overrides: model; overrides: output_schema; overrides: tools
        item: arrived; item: accepted; rejected: wrong; Check: completed; item: answer, stopped
    """,
    "remedies": """
        item: recovery, resend; item: recovery, reasoning; item: recovery, images; item: recovery, order
        item: recovery, shrink-1; item: recovery, last-trial; item: recovery, omit
        item: recovery, helped; item: recovery, keep; item: trial; item: compaction; item: answer, failed
    """,
    "remote": """
        Survey: completed; Survey at a host: completed; Survey at a host: schedule_to_start timeout
        Operate at a host: completed; Operate at a host: schedule_to_start timeout; Operate at a host: cancelled
        Operate to cancel at a host: schedule_to_start timeout
        Locate: completed; reassigned: lost; reassigned: running
    """,
    "repeats": "rejected: with-settings; run: continues with malformed; nothing recorded for the signal input",
    "replies": "item: reply-to; item: reply with failure; sends: answer; sends: in vain",
    "rollovers": "run: continues with calls; local: Register; control: approve",
    "schedules": "Fire: gave nothing; Fire: retried; overrides: approvals",
    "served-locally": "setting: sandbox; control: fork",
    "stops": "control: stop; run: continues closed, with pending inputs; Seal: completed; run: completed",
    "subagent-endings": "child: terminated; control: cancel; control: stop; item: operation, failed",
    "subagent-rollovers": """
        run: continues with calls; run: continues with parent; run: continues on another queue; local: Probe
        timer canceled: look for an agent
    """,
    "subagents": """
        Find: completed; child: started; child: completed; sends: bulletin; sends: input; item: grant with refusal
        control: approve; control: result; Check: completed; timer canceled: wait for agents to end
    """,
    "two-operations": "reassigned: lost; reassigned: running",
    "unclaimed": "Operate: schedule_to_start timeout; Operate at a host: completed",
    "unreadable": "rejected: no id; rejected: nested; rejected: with-settings",
    "update-rollovers": "Update ask: unfinished; Update ask: answered; run: continues with calls",
    "updates": """
        Update ask: answered; Update ask: rejected; Update ask: waiting
        Update answer: answered; Update answer: pending
    """,
    "waits": """
        wait: client; wait: question; wait: result; wait: timer; item: input with interim; run: continues with calls
        control: result; refused: result; item: operation, failed; item: operation, cancelled
        timer fired: reminder or time budget; timer canceled: reminder or time budget
    """,
}
"""The paths that each scene must take, in the phrases of facts.py."""

SCENES = sorted({*PATHS, *map(scene_of, ARCHIVES)})


def case(archive):
    """The quick run has one recording of each scene. The flood has 8,000 events, which take seconds just to read."""
    scene = scene_of(archive)
    is_slow = scene == "flood" or archive != archives(scene)[0]
    return pytest.param(archive, id=f"{release_of(archive)}/{scene}", marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.slow
@pytest.mark.parametrize("archive", [case(archive) for archive in ARCHIVES])
@pytest.mark.parametrize("registry", REGISTRY_CASES)
async def test_scene_replays(archive, registry, tmp_path):
    async def each():
        for history in runs(tmp_path):
            yield history

    shutil.unpack_archive(archive, tmp_path)
    # Workers run the workflow without Temporal's sandbox too. test_stored.py replays in it.
    # Debug mode turns off the deadlock detector, which a busy machine can trip while it replays the flood.
    replay = replayer(tmp_path, REGISTRIES[registry], workflow_runner=UnsandboxedWorkflowRunner(), debug_mode=True)
    results = await replay.replay_workflows(each(), raise_on_replay_failure=False)
    assert results.replay_failures == {}


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
def test_scene_takes_its_paths(scene, tmp_path):
    facts = set()
    for archive in archives(scene):
        shutil.unpack_archive(archive, folder := tmp_path / archive.parent.name)
        facts.update(fact for history in runs(folder) for fact in facts_of(history))
    assert {path.strip() for path in re.split("[;\n]", PATHS[scene].strip())} - facts == set()
