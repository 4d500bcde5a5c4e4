"""What an import does with a child's pending inputs. `tests/integration/test_whole_trees.py` has the rest."""

from dawam.session.inputs import inbox
from dawam.session.log.draft import Draft
from dawam.session.log.importing import detach
from dawam.session.subagents.protocol import FROM_PARENT, ChildLimits
from support.tree import Tree, agent


def test_child_takes_on_its_parents_unread_limits_but_not_its_controls():
    tree = Tree()
    tree.root.model_calls(agent())
    state = tree["call00001"].state
    operation = state.tree.parent.operation
    incoming = [
        ChildLimits(operation=operation, bounds={"approvals": {"Bash": "deny"}}, task_queue="theirs", grants={}),
        ChildLimits(operation="another", bounds={"tools": []}, task_queue="theirs", grants={}),
        inbox.ControlInput(id=f"{FROM_PARENT}stop", payload=inbox.Stop()),
        inbox.ExternalInput(id="a", payload="Hello"),
    ]
    draft = Draft(state, state.at)
    kept = detach(draft, [entry.to_json().decode() for entry in incoming], operation)
    assert list(map(inbox.read, kept)) == incoming[-1:]
    assert (draft.state.settings.bounds["approvals"], draft.state.settings.bounds.get("tools")) == (
        {"Bash": "deny"},
        None,
    )
    assert not draft.state.tree.answers_to_parent
