"""Which of the answers in a client's copy of a reply become controls."""

from types import SimpleNamespace

import pytest

from dawam.frontends.web.vercel import inputs
from dawam.frontends.web.vercel.transcript import Transcript
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.subagents.protocol import CallStatus


@pytest.mark.parametrize(
    ("approval_id", "actions"), [("call00001", []), ("call00001@8", []), ("call00001@12", ["approve"])]
)
def test_a_call_that_is_held_again_needs_a_new_approval(monkeypatch, approval_id, actions):
    held = CallStatus(call_id="call00001", tool="Bash", preview="", started=0, waits_for="approval")
    monkeypatch.setattr(inputs, "calls_of", lambda _: [held])
    transcript = Transcript("", [log.Controlled(seq=9, id="first", control=inbox.Approve(call_id="call00001"))])
    part = {"type": "tool-Bash", "toolCallId": "call00001", "state": "approval-responded"}
    reply = inputs.UIMessage(
        id="r", role="assistant", parts=[part | {"approval": {"id": approval_id, "approved": True}}]
    )
    run = SimpleNamespace(state=SimpleNamespace(seq=12))
    plan = inputs._with_answers(inputs.Plan("m", "m"), reply, run, transcript)
    assert [one.payload.action for one in plan.inputs] == actions
