"""A script and a worker that grow a tree of sessions."""

from dawam import Deferred, tool

from .provider import Call, Say

ONE, TWO = "call00001", "call00002"


def delegating(request):
    """`agent REST` hands REST to a child, `call TOOL` and `ask QUESTION` call a tool, and all else is repeated."""
    last = request.new[-1]
    verb, _, rest = last.text.partition(" ") if last.role == "user" else ("", "", "")
    calls = {"agent": Call("Agent", {"task": rest}), "ask": Call("AskUser", {"question": rest}), "call": Call(rest)}
    return Say(calls=[calls[verb]]) if verb in calls else Say(last.text)


@tool(needs_approval=True)
def refund() -> str:
    return "paid"


@tool
def track() -> Deferred:
    return Deferred(timeout=7200, waits_for="the carrier")


async def tree_worker(rig, *more):
    rig.provider.script = delegating
    return await rig.worker(tools=[refund, track, *more], expose=["*", "Agent", "AskUser"])


async def calls_that(rig, waits_for):
    status = await rig.client.status(rig.session)
    return [call for call in (*status.running_calls, *status.pending_approvals) if call.waits_for == waits_for]
