"""Putting a session's view together from its head and its runs."""

from dawam.session.state import State
from dawam.store.log.history import Run
from dawam.store.log.reader import SessionView
from dawam.store.log.segments import Head
from dawam.workflows.payloads import RunStart


def test_run_that_is_terminated_after_its_seal_has_each_unread_signal_pending_once():
    head = Head(session="s", run="r", sealed=True, run_start=RunStart(state=State(), pending=("unread", "twice")))
    view = SessionView(head, pending=list(head.run_start.pending))
    view.add(Run("r", signals=["read", "unread", "twice", "after the seal", "twice"], cursor=1))
    assert view.pending == ["unread", "twice", "after the seal", "twice"]
