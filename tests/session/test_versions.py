"""Stored data of an unknown version is an explicit error, and a deploy cannot change a session's past."""

import json

import pytest

from dawam.session.errors import VersionError
from dawam.session.state import State
from dawam.store.segments import parse_items
from dawam.translators.registry import Registry


def test_every_item_and_operation_carries_its_version(session):
    session.finish(*session.model_calls("ls"))
    lines = [json.loads(item.to_json()) for item in session.log]
    assert {line["v"] for line in lines} == {1}
    assert [operation["version"] for line in lines for operation in line.get("operations", ())] == [1]


@pytest.mark.parametrize("version", [2, 0, "1", None])
@pytest.mark.parametrize("kind", ["closed", "not-yet-invented"])
def test_item_of_another_version_is_refused_with_both_versions(kind, version):
    with pytest.raises(VersionError, match=f"a log item has version {version!r}; supported: 1"):
        parse_items(json.dumps({"v": version, "kind": kind, "reason": "stop"}).encode())


def test_state_of_another_version_is_refused_with_both_versions():
    with pytest.raises(VersionError, match="state has version 2; supported: 1"):
        State.model_validate_json('{"v": 2, "seq": "counted another way"}')


def test_deploy_that_removes_a_tool_keeps_the_past_and_the_running_calls_result(session):
    session.finish(*session.model_calls("ls"))
    (slow,) = session.model_calls("sleep 5")
    session.tools = Registry()
    session.roll_over()
    session.finish(slow, "woke")
    assert session.last_request.context.tools == session.requests[0].context.tools
    assert "woke" in session.last_request.results[slow]
    (gone,) = session.model_calls("ls")
    assert session.last_request.results[gone] == "Unknown tool 'Bash'. Available: none."
