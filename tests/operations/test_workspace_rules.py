"""The rules of `.claude/settings.json`."""

import json

import pytest

from dawam.activities.tools.files.access import FileScope
from dawam.activities.workspace.rules import MAX_RULES, read_rules
from dawam.session.errors import UsageError
from dawam.session.settings.configuration import RuleLists

DENIES_RM = '{\n  "permissions": {"deny": ["Bash(rm:*)"]}\n}\n'


def write(folder, content, name="settings.json"):
    (folder / ".claude").mkdir(parents=True, exist_ok=True)
    data = json.dumps({"permissions": content}) if isinstance(content, dict) else content
    (folder / ".claude" / name).write_bytes(data.encode() if isinstance(data, str) else data)


def read(workspace, top=None):
    return read_rules(workspace, top, FileScope())


def test_ask_and_deny_of_every_file_hold_and_allow_is_not_read(bench):
    inner = bench.workspace / "inner"
    write(bench.home, {"deny": ["Read(~/notes/**)"]})
    write(bench.workspace, {"deny": ["Bash(rm:*)"], "allow": ["Bash"], "defaultMode": "bypassPermissions"})
    write(inner, {"ask": ["MultiEdit", "mcp__files"]}, "settings.local.json")
    rules, warnings = read(inner, bench.workspace)
    assert rules == RuleLists(
        deny=(f"Read({bench.home}/notes/**)", "Bash(rm:*)"), ask=("Edit", "mcp__files", "mcp__files__*")
    )
    assert warnings == []


@pytest.mark.parametrize(
    "saved",
    [
        DENIES_RM.encode("utf-8-sig"),
        DENIES_RM.encode("utf-16"),
        DENIES_RM.replace("\n", "\r\n"),
        '// ours\n{"permissions": {"deny": ["Bash(rm:*)",], "ask": null},}',
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "comment and commas"],
)
def test_file_as_people_save_it_reads_as_a_clean_one(bench, saved):
    write(bench.workspace, saved)
    assert read(bench.workspace) == (RuleLists(deny=("Bash(rm:*)",)), [])


@pytest.mark.parametrize("content", ["", "{}", '{"model": "x"}', {"allow": ["Bash"]}])
def test_file_with_no_rules_adds_none(bench, content):
    write(bench.workspace, content)
    assert read(bench.workspace) == (None, [])


@pytest.mark.parametrize(
    "content", [DENIES_RM[:-4], "[]", {"deny": [1]}, {"deny": [f"T{n}" for n in range(MAX_RULES + 1)]}]
)
def test_file_that_cannot_be_used_stops_the_session_and_is_named(bench, content):
    write(bench.workspace, content)
    with pytest.raises(UsageError, match=r"\.claude"):
        read(bench.workspace)


def test_rule_that_cannot_be_matched_becomes_a_wider_question(bench):
    write(bench.workspace, {"deny": ["Task(explorer)"]})
    rules, (warning,) = read(bench.workspace)
    assert (rules, "Agent(explorer)" in warning) == (RuleLists(ask=("Agent",)), True)
