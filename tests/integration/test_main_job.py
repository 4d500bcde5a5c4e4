"""A prompt in, Bash in a real workspace, an answer out: through kills, and from any Temporal client."""

import json

import pytest

from dawam.embedded.temporal_cli import temporal_binary
from support.provider import Say, bash
from support.rig import until


async def test_prompt_runs_bash_and_only_the_answer_is_on_stdout(rig):
    (rig.workspace / "a.txt").write_text("alpha")

    def script(seen):
        results = "\n".join(message.text for message in seen.new)
        return Say("It says alpha" if "alpha" in results else "Wait") if seen.turn else Say("Look", [bash("cat a.txt")])

    rig.provider.script = script
    run = await rig.dawam("run", "What is in a.txt?", "--session", rig.session)
    assert (run.code, run.out) == (0, "It says alpha\n")
    assert "Bash: cat a.txt" in run.err
    assert (await rig.client.status(rig.session)).state == "closed"


async def test_command_outlives_a_killed_run_and_delivers_its_exit_code(rig):
    command = "echo x >> f; until [ -e go ]; do sleep 0.05; done; exit 7"
    rig.provider.script = lambda seen: Say(seen.new[-1].text) if seen.turn else Say(calls=[bash(command)])
    first = rig.spawn("run", "Go", "--session", rig.session)
    await until((rig.workspace / "f").exists)
    first.kill()
    second = rig.spawn("run", "--session", rig.session)
    await until(lambda: "Session" in second.err)
    (rig.workspace / "go").touch()
    await second.ended()
    assert second.code == 0
    assert "exit code 7" in second.out
    assert (rig.workspace / "f").read_text() == "x\n"
    assert len(await rig.items("result")) == 1


@pytest.mark.slow
async def test_slow_call_gets_a_placeholder_and_no_request_is_made_to_wait(rig):
    slow = bash("until [ -e go ]; do sleep 0.05; done; echo slow-done")
    rig.provider.script = [Say(calls=[slow, bash("echo fast-done")]), Say("Waiting"), Say("Done")]
    async with await rig.worker():
        sent = await rig.client.send(rig.session, "Go")
        await until(lambda: rig.provider.requests[1:])
        (rig.workspace / "go").touch()
        assert (await rig.client.wait(rig.session, sent)).text == "Done"
    first, second, third = rig.provider.requests
    assert second.time - first.time > 0.9
    placeholder, fast = second.results.values()
    assert "fast-done" in fast
    assert "call00001" in placeholder and "slow-done" not in placeholder
    assert third.results == second.results
    assert "slow-done" in third.new[-1].text
    assert "call00001" in third.new[-1].text


@pytest.mark.slow
async def test_three_deliveries_by_the_temporal_cli_make_one_message(rig):
    async def temporal(*arguments):
        process = await rig.start(temporal_binary(), "workflow", *arguments, "--workflow-id", rig.session).ended()
        assert process.code == 0, process.err
        return process.out

    rig.provider.script = [Say("Paid")]
    signal = json.dumps({"id": "evt-1", "type": "external-input", "payload": "Is invoice 7 paid?"})
    async with await rig.worker():
        for _ in range(3):
            await temporal(
                *("signal-with-start", "--type", "Session", "--task-queue", rig.queue),
                *("--signal-name", "input", "--signal-input", signal),
            )
        await rig.client.wait(rig.session, "evt-1")
        queried = await temporal("query", "--name", "answer", "--input", '"evt-1"', "--output", "json")
    assert json.loads(queried)["queryResult"] == [{"state": "answered", "text": "Paid"}]
    assert [seen.user_texts for seen in rig.provider.requests] == [["Is invoice 7 paid?"]]
