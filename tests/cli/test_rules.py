"""Rules on arguments, and the prompt for a held call, as a person meets them."""

import pytest

from dawam import Settings
from support.obedient import obedient
from support.provider import Say, bash
from support.rig import until


@pytest.fixture
def rig(rig):
    def script(seen):
        verb, _, rest = seen.new[-1].text.partition(" ")
        return Say(calls=[bash(command) for command in rest.split(",")]) if verb == "each" else obedient(seen)

    rig.provider.script = script
    return rig


def made(rig):
    return sorted(path.name for path in rig.workspace.glob("?"))


async def results(rig):
    return {item.call_id: item.text for item in await rig.items() if item.kind == "result"}


@pytest.mark.slow
@pytest.mark.parametrize("front", ["run", "chat"])
async def test_prompt_takes_a_yes_always_and_a_reason(rig, terminal, front):
    screen, prompt = terminal(), "each touch a,touch b,touch c,touch d,touch e,echo 1,echo 2,touch f > g\u202e,touch h"
    flags = "--session", rig.session, "--ask", "Bash", "--allow", "Bash(touch a)", "--allow", "Bash(touch h)"
    screen.dawam(front, *flags, *[prompt] * (front == "run"))
    if front == "chat":
        await screen.shows("Ctrl-D leaves")
        screen.enter(prompt)
    # The reply comes while a card is open.
    await screen.shows("Heard: ")
    for number in (2, 3, 4):
        await screen.shows(f"Run call0000{number}?")
        screen.enter("y")
    await screen.shows("Run call00005?")
    screen.enter("Use another name")
    shown = await screen.shows("Run call00006? Type y, a (always), w (always in this workspace), n")
    assert "echo 1\n  Always would allow Bash(echo ...)" in shown
    screen.enter("a")
    assert "command: touch f > g\\u202e" in await screen.shows("Run call00008? Type y, n")
    screen.enter("a")
    await screen.shows("Type y to run it once")
    screen.enter("n")

    async def all_results():
        return len(found := await results(rig)) == 9 and found

    found = await until(all_results)
    assert made(rig) == ["a", "b", "c", "d", "h"]
    assert (found["call00005"].endswith("Reason: Use another name"), found["call00007"][0]) == (True, "2")


@pytest.mark.slow
async def test_always_from_the_command_line_is_for_the_sessions_rules_and_not_the_hosts(rig, inline):
    async def held(count):
        return len(calls := (await rig.client.status(rig.session)).pending_approvals) == count and calls

    async with await rig.worker(policy={"Bash": "ask"}, allow=["Bash(echo *)"]):
        sent = await rig.client.send(rig.session, "each echo 1,touch a", settings=Settings(approvals={"Bash": "ask"}))
        own, hosts = await until(lambda: held(2))
        assert "--always would allow Bash(echo ...)" in (await inline("status", rig.session)).out
        refused = await inline("approve", rig.session, hosts.call_id, "--always")
        assert (refused.code, "approve it once" in refused.err) == (2, True)
        assert (await inline("approve", rig.session, own.call_id, "--always")).code == 0
        await rig.client.deny(rig.session, hosts.call_id)
        await rig.client.wait(rig.session, sent)
        assert "again" in (await rig.client.ask(rig.session, "bash echo again")).text
    assert made(rig) == []
