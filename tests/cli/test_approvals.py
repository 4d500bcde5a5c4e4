"""Approvals with who, why and changed arguments."""

import pytest

from dawam import tool
from support.delegating import ONE, calls_that, delegating, tree_worker
from support.provider import Call, Say
from support.rig import until

PATH = f"{ONE}/{ONE}"


@tool(needs_approval=True)
def pay(order: int, amount: int) -> str:
    return f"paid {amount} for {order}"


async def desk(rig):
    def paying(request):
        is_asked = request.new[-1].text == "pay"
        return Say(calls=[Call("pay", {"order": 7, "amount": 500})]) if is_asked else delegating(request)

    worker = await tree_worker(rig, pay)
    rig.provider.script = paying
    return worker


@pytest.mark.slow
@pytest.mark.parametrize(("prompt", "call"), [("pay", ONE), ("agent pay", PATH)], ids=["own", "descendant's"])
async def test_changed_arguments_are_checked_and_shown_with_who_and_why(rig, inline, prompt, call):
    approve = ("approve", rig.session, call, "--by", "u-1\x1b[2J", "--reason", "Over\nthe limit", "--arguments")
    async with await desk(rig):
        sent = await rig.client.send(rig.session, prompt)
        await until(lambda: calls_that(rig, "approval"))
        refused = await inline(*approve, '{"amount": "lots"}')
        assert (refused.code, "still held" in refused.err, "amount" in refused.err) == (2, True, True)
        assert (await inline(*approve, '{"amount": 120}', "--id", "form")).err == f"{call} is approved.\n"
        assert "paid 120 for 7" in (await rig.client.wait(rig.session, sent)).text
    assert (await inline(*approve, '{"amount": 120}', "--id", "form")).err == f"{call} is approved.\n"
    assert (await inline(*approve, '{"amount": 130}', "--id", "form")).code == 2

    late = await inline("deny", rig.session, call)
    assert (late.code, "it was already approved by u-1" in late.err) == (2, True)

    chart = (await inline("log", rig.session, "--timeline")).out
    assert f'\n    {call} approved by u-1\\u001b[2J with {{"amount": 120}}: Over the limit\n' in chart
    assert "lots" not in chart
    log = (await inline("log", rig.session if call == ONE else f"{rig.session}/{ONE}")).out
    assert '"reason":"Over\\nthe limit","by":"u-1\\u001b[2J"' in log
    assert 'the approver changed it to {"order": 7, "amount": 120}' in log


@pytest.mark.slow
async def test_with_no_worker_a_decision_says_whether_an_earlier_one_stands_in_its_way(rig, inline):
    approve, deny = ("approve", rig.session, ONE), ("deny", rig.session, ONE, "--by", "u-2", "--reason", "No")
    async with await desk(rig):
        sent = await rig.client.send(rig.session, "pay")
        await until(lambda: calls_that(rig, "approval"))
    assert (await inline(*approve, "--arguments", '{"amount": "lots"}')).code == 0
    denied = await inline(*deny)
    assert (denied.code, "only if those arguments are refused" in denied.err) == (0, True)
    for late in (await inline(*deny), await inline(*approve, "--arguments", '{"amount": 1}')):
        assert (late.code, "it was already denied by u-2" in late.err) == (2, True)
    async with await desk(rig):
        assert "Reason: No" in (await rig.client.wait(rig.session, sent)).text
    assert f"{ONE} denied by u-2: No" in (await inline("log", rig.session, "--timeline")).out


@pytest.mark.slow
@pytest.mark.parametrize(("prompt", "call"), [("pay", ONE), ("agent pay", PATH)], ids=["own", "descendant's"])
async def test_with_no_worker_an_approval_behind_an_unread_interrupt_is_refused(rig, inline, prompt, call):
    async with await desk(rig):
        await rig.client.send(rig.session, prompt)
        await until(lambda: calls_that(rig, "approval"))
    await rig.client.deliver(rig.session, {"type": "control", "id": "esc", "payload": {"action": "interrupt"}})
    assert (await inline("approve", rig.session, call)).code == 2


@pytest.mark.parametrize("arguments", ["", "amount=120", "[120]", "null", '{"amount": NaN}'])
async def test_arguments_that_are_no_json_object_are_refused(rig, inline, arguments):
    ended = await inline("approve", rig.session, ONE, "--arguments", arguments)
    assert (ended.code, ended.err.startswith("dawam: --arguments ")) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(("prompt", "call"), [("pay", ONE), ("agent pay", PATH)], ids=["own", "descendant's"])
async def test_run_that_lacks_the_tool_leaves_an_approved_call_to_the_worker_that_has_it(rig, inline, prompt, call):
    async with await desk(rig):
        sent = await rig.client.send(rig.session, prompt)
        await until(lambda: calls_that(rig, "approval"))
    assert (await inline("approve", rig.session, call)).code == 0
    refused = await rig.dawam("run", "--session", rig.session)
    assert (refused.code, f"{call} needs the tool 'pay'" in refused.err) == (2, True), refused.err
    async with await desk(rig):
        assert "paid 500 for 7" in (await rig.client.wait(rig.session, sent)).text
