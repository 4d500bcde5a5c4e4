"""What becomes of a caller's input, and what a caller is shown. These need no server."""

import json
from typing import get_args

import pytest
from pydantic import BaseModel

from dawam import Access, Answer, Item, Live, Settings, UsageError
from dawam.frontends.web import redaction
from dawam.frontends.web.access import GRANTS, RefusalError
from dawam.frontends.web.events import live_events
from dawam.frontends.web.serving import TOKEN_ACCESS
from dawam.session.budget.spent import Spent
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.state import State
from dawam.session.status import Status
from dawam.session.subagents.protocol import Bulletin, CallStatus, Diff
from dawam.store.log.segments import parse_items
from support.tree import Tree, agent

CUSTOMER = {"labels": {"user": "ann"}, "write": True}


def text(**fields):
    return {"id": "a", "type": "external-input", "payload": "Hi", **fields}


def control(action, **fields):
    return {"id": "a", "type": "control", "payload": {"action": action, **fields}}


def admit(signal, access=None, **fields):
    return (access or Access(**CUSTOMER | fields)).admit(inbox.read_input(json.dumps(signal)))


NEEDS = [
    *((control(action), {action}) for action in ("stop", "stop-when-idle", "continue", "compact")),
    *((control(action, call_id="call00001"), {action}) for action in ("approve", "deny", "cancel")),
    (control("approve", call_id="call00001", by="the boss"), {"approve", "by"}),
    (control("approve", call_id="call00001", always=True), {"approve", "allow"}),
    (control("settings", settings={"allow": ["Unsandboxed(npm ci)"]}), {"settings", "allow", "unsandboxed"}),
    (control("fork", at=1, settings={"allow": ["Unsandboxed"]}), {"fork", "allow", "unsandboxed"}),
    *(
        (text(**{where: {"allow": ["Unsandboxed(*)"]}}), {"allow", "unsandboxed"})
        for where in ("settings", "overrides")
    ),
    (control("move", task_queue="q"), {"move"}),
    (control("fork", at=1, settings={"workspace": "/"}), {"fork", "workspace"}),
    (control("settings", settings={"approvals": None}), {"settings", "approvals"}),
    (control("continue", settings={"model": "a:b"}), {"continue", "model"}),
    (control("interrupt") | {"reply_to": {"workflow_id": "w", "signal": "s"}}, {"reply_to"}),
    (text(reply_to={"workflow_id": "w", "signal": "s"}), {"reply_to"}),
    ({"id": "a", "type": "crash", "payload": {"reason": "Trust me"}}, {"crash"}),
    *((text(**{where: {name: None}}), {name}) for name in Settings.model_fields for where in ("settings", "overrides")),
]


@pytest.mark.parametrize(("signal", "names"), NEEDS)
def test_each_control_and_setting_needs_its_own_grant(signal, names):
    assert admit(signal, grants=names)["id"] == "a"
    for name in names:
        with pytest.raises(RefusalError, match=name):
            admit(signal, grants=GRANTS - {name})


@pytest.mark.parametrize("rule", ["Bash(*)", "Read(/etc/*)"])
def test_patterns_of_a_caller_without_the_grant_unsandboxed_hold_only_in_a_sandbox(rule):
    patch = {"allow": [rule]}
    limited, trusted = Access(**CUSTOMER, grants={"allow"}), Access(**CUSTOMER, grants={"allow", "unsandboxed"})
    assert admit(text(settings=patch), limited)["settings"] == patch | {"sandboxed_only": True}
    assert admit(text(settings=patch), trusted)["settings"] == patch


@pytest.mark.parametrize(("signal", "names"), NEEDS)
def test_the_token_has_all_but_context_reply_to_and_queues(signal, names):
    if names & {"context", "reply_to", "move", "operations_queue", "fairness_key", "expire_after"}:
        with pytest.raises(RefusalError):
            admit(signal, TOKEN_ACCESS)
    else:
        assert admit(signal, TOKEN_ACCESS)["id"] == "a"


def test_authorize_supplies_context_and_by_whatever_is_granted():
    class User(BaseModel):
        name: str

    given = {"context": User(name="ann"), "by": "ann", "grants": GRANTS}
    overrides = admit(text(overrides={"context": "boss", "max_turns": 3}), **given)["overrides"]
    assert overrides == {"context": {"name": "ann"}, "max_turns": 3}
    assert admit(control("continue"), **given)["overrides"] == {"context": {"name": "ann"}}
    assert "overrides" not in admit(control("interrupt"), **given)
    assert admit(control("deny", call_id="call00001", by="boss"), **given)["payload"]["by"] == "ann"


@pytest.mark.parametrize(("labels", "kept"), [(None, {}), ({"user": "bob", "topic": "a"}, {"topic": "a"})])
def test_a_caller_who_may_set_labels_keeps_its_own(labels, kept):
    assert admit(text(settings={"labels": labels}), grants={"labels"})["settings"]["labels"] == kept | {"user": "ann"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "needs labels or sessions"),
        ({"labels": {}, "write": True}, "needs labels or sessions"),
        ({"labels": {"user": None}}, "labels"),
        ({"sessions": "ticket-7"}, "sessions: it is True, False or a function"),
        ({"sessions": True, "write": "no"}, "write: it is"),
        ({"sessions": True, "grants": ["aprove"]}, "no 'aprove' to grant"),
    ],
)
def test_an_access_that_might_allow_more_than_was_meant_is_an_error(fields, cause):
    with pytest.raises(UsageError, match=cause):
        Access(**fields)


def test_every_listed_field_is_one_of_its_item():
    kinds = {kind.model_fields["kind"].default: kind for kind in get_args(get_args(Item)[0])}
    for kind, paths in [*redaction.FIELDS.items(), *redaction.DETAILS.items()]:
        assert {path.partition(".")[0] for path in paths.split()} <= kinds[kind].model_fields.keys()


def test_a_kind_that_is_not_listed_shows_only_its_place():
    item = log.ReplyOwed(seq=7, id="a", to=inbox.ReplyTo(workflow_id="w", signal="s"))
    assert redaction.item(item, details=True) == {"v": 1, "seq": 7, "at": 0, "kind": "reply-to"}


def test_the_words_of_providers_and_of_a_context_validator_are_details():
    quoting = "it quotes SECRET"
    items = [
        log.Aborted(cause="error", message=quoting),
        log.Recovery(action="try", text=quoting),
        log.Answered(inputs=("a",), state="failed", text=quoting),
        *(log.Note(cause=cause, text=quoting) for cause in ("call", "gap", "reset")),
        log.Rejected(reason=quoting, cause="context"),
        *parse_items(json.dumps({"v": 1, "kind": "rejected", "reason": f"context: {quoting}"}).encode()),
        log.Controlled(id="a", control=inbox.Stop(), refusal=quoting, cause="context"),
        log.Controlled(id="a", control=inbox.Stop(), refusal=quoting, cause="approved"),
    ]
    for details in (False, True):
        seen = [redaction.item(item, details=details) for item in items]
        answers = [Answer(state="failed", text=quoting), Answer(state="rejected", text=quoting, cause="context")]
        seen += [redaction.answer(answer, details=details) for answer in answers]
        seen += [redaction.live(Live(**{name: quoting}), details=details) for name in ("error", "waiting_for")]
        assert {"SECRET" in str(one) for one in seen} == {details}


@pytest.mark.parametrize("approval", [{}, {"arguments": {"task": "Other"}}, {"reason": "Go ahead"}])
def test_why_an_agent_failed_is_a_detail_however_its_call_was_approved(approval):
    tree = Tree(approvals={"Agent": "ask"})
    (held,) = tree.root.model_calls(agent())
    tree.root.control("approve", call_id=held, **approval)
    tree[held].model_fails("it quotes SECRET")
    for details in (False, True):
        assert ("SECRET" in str([redaction.item(item, details=details) for item in tree.settle().log])) == details


def test_why_an_agent_was_not_started_is_for_all():
    tree = Tree(max_agents=0)
    tree.root.model_calls(agent())
    assert "max_agents" in redaction.item(tree.settle().items("result")[0], details=False)["text"]


@pytest.mark.parametrize(
    ("diff", "is_for_all"),
    [
        (Diff(state="whole", text="--- a\n+++ a\n@@ -1 +0,0 @@\n-MARK"), True),
        (
            Diff(state="partial", text="--- a\n+++ a\n@@ -1 +0,0 @@\n-MARK\n[The rest is too long]", truncated=True),
            True,
        ),
        (Diff(state="partial", text="[No diff: the workspace /MARK is not a folder]"), False),
    ],
)
def test_a_diff_is_for_all_but_why_there_is_none_is_a_detail(diff, is_for_all):
    call = CallStatus(call_id="call00001", tool="Write", preview="a", started=0, waits_for="approval", diff=diff)
    bulletin = Bulletin(call_id="call00001", operation="o", session="s", spent=Spent(), turns=1, calls=(call,))
    status = Status.of(State()).model_copy(update={"pending_approvals": (call,)})
    for details in (False, True):
        items = [log.Previewed(call_id="call00001", diff=diff), log.Heard(bulletin=bulletin)]
        seen = [redaction.item(item, details=details) for item in items]
        seen += [redaction.status(status, Access(**CUSTOMER, grants={"details"} if details else ()), None)]
        assert {"MARK" in str(one) for one in seen} == {details or is_for_all}


def test_a_delta_adds_to_the_text_unless_it_is_the_first():
    def deltas(told, now):
        found = live_events(Live(turn=1, attempt=1, text=told), now, details=False)
        return [(one["first"], one["text"]) for one in found]

    assert deltas("Hel", Live(turn=1, attempt=1, text="Hello")) == [(False, "lo")]
    assert deltas("Hel", Live(turn=1, attempt=1, text="Hel")) == []
    assert deltas("Hel", Live(turn=1, attempt=2, text="Hello")) == [(True, "Hello")]
    assert deltas("Hel", Live(turn=1, attempt=2)) == [(True, "")]
    assert deltas("Hel", Live()) == []
