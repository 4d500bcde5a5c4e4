"""Putting a session's view together from its head and its runs."""

from dawam.activities.log.opening import controls_for_resets
from dawam.session.inputs import inbox
from dawam.session.state import State
from dawam.session.subagents.protocol import Parent
from dawam.store.log.history import Reset, Run
from dawam.store.log.reader import SessionView
from dawam.store.log.segments import Head
from dawam.workflows.payloads import RunStart


def test_run_that_is_terminated_after_its_seal_has_each_unread_signal_pending_once():
    head = Head(session="s", run="r", sealed=True, run_start=RunStart(state=State(), pending=("unread", "twice")))
    view = SessionView(head, pending=list(head.run_start.pending))
    view.add(Run("r", signals=["read", "unread", "twice", "after the seal", "twice"], cursor=1))
    assert view.pending == ["unread", "twice", "after the seal", "twice"]


async def test_subagent_that_is_reset_twice_is_closed_again_after_the_second_fork():
    state = State(seq=9)
    state.tree.parent = Parent(session="p", call_id="call00001", operation="o", child="p/call00001", depth=1)
    view = SessionView(None, state, resets=[Reset("a", 3, 0), Reset("b", 5, 0)])
    controls = [inbox.read(text).payload.action for text in await controls_for_resets(None, view)]
    assert controls == ["fork", "fork", "stop-when-idle"]
