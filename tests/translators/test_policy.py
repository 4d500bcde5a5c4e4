"""What the rules of the worker and of the session say about a call."""

import random

import pytest

from dawam.session.calls.operations import Work
from dawam.session.settings.restrictions import both, loosened, strictest
from dawam.session.settings.rule_checks import impossible_rules, split_rules
from dawam.translators.policy.call import PlannedCall
from dawam.translators.policy.decision import Judge, Source

TOOLS = ("Bash", "Read", "Edit", "Write", "BashInput", "BashOutput", "Cancel")


def rules(ask=(), deny=(), allow=()):
    return {"approvals": dict.fromkeys(ask, "ask") | dict.fromkeys(deny, "deny"), "allow": list(allow)}


def call(tool, text="x", *, is_built_in=True):
    given = {"Bash": {"command": text}, "BashInput": text}.get(tool, {"path": text})
    return PlannedCall(tool, is_built_in, [Work(type="test", input=given)], "/ws")


def judge(session=None, worker=None):
    return Judge(Source.of(worker or {}), session or {})


def verdicts(session=None, worker=None):
    found = {tool: judge(session, worker).verdict(call(tool)) for tool in TOOLS}
    return {tool: verdict for tool, verdict in found.items() if verdict != "allow"}


GIT = rules(ask=["Bash"], allow=["Bash(git status*)", "Bash(ls *)"])


@pytest.mark.parametrize(
    "command",
    ["git status", "git  status -s $DIR", "ls", "git status && ls -l | ls", "git status $(ls)", "git status 2>&1"],
)
def test_command_runs_if_every_part_is_allowed(command):
    assert judge(GIT).verdict(call("Bash", command)) == judge(worker=GIT).verdict(call("Bash", command)) == "allow"


@pytest.mark.parametrize(
    "command",
    [
        *("git status; rm x", "git status $(rm x)", "git status > x", "git status\nrm x", "git status `rm x`"),
        *("git status & rm x", "git status 'x", "lsof", "./ls", "PATH=. ls", "ls=1 rm x", "> x", "ls ${X:=1}", "$X"),
    ],
)
def test_any_other_command_is_asked(command):
    assert judge(GIT).verdict(call("Bash", command)) == "ask"


@pytest.mark.parametrize("policy", ["ask", "deny"])
def test_ask_or_deny_on_a_command_finds_it_anywhere_and_holds_for_what_cannot_be_read(policy):
    one = judge(rules(**{policy: ["Bash(rm *)"]}))
    held = ["rm", "ls; rm x", "ls $(rm x)", "/bin/rm x", "'rm' x", "A=1 rm x", "sudo -n rm x", "if ls; then rm x; fi"]
    assert {one.verdict(call("Bash", command)) for command in (*held, "$X x", "ls 'x")} == {policy}
    assert {one.verdict(call("Bash", command)) for command in ("echo rm x > y", "rmdir x", "X=1")} == {"allow"}


def test_allow_lifts_only_an_ask_of_its_own_source_and_never_a_deny():
    allow, everything = rules(allow=["*", "Bash(x)"]), ["*", "Bash(x)"]
    assert verdicts(allow, rules(ask=["Bash"]))["Bash"] == verdicts(rules(ask=["Bash"]), allow)["Bash"] == "ask"
    assert verdicts(rules(deny=["*"], allow=everything)) == dict.fromkeys(TOOLS, "deny")
    assert verdicts(rules(deny=["Bash(x)"], allow=everything))["Bash"] == "deny"
    assert verdicts(rules(ask=["*"], allow=everything)) == {}


def test_allow_does_not_lift_a_narrower_ask():
    one = judge(rules(ask=["Bash(git push*)"], allow=["Bash", "Bash(git *)", "Bash(git push --dry-run)"]))
    assert [one.verdict(call("Bash", command)) for command in ("git push", "git push --dry-run")] == ["ask", "allow"]


@pytest.mark.parametrize("rule", ["Bash", "B?sh"])
def test_rule_for_bash_holds_for_the_tools_that_do_what_a_command_could(rule):
    assert verdicts(rules(ask=[rule])) == verdicts(worker=rules(ask=[rule])) == dict.fromkeys(TOOLS[:5], "ask")
    assert verdicts(rules(deny=[rule])) == dict.fromkeys(TOOLS[:6], "deny")


def test_tool_follows_the_rules_for_bash_unless_the_same_source_asks_or_denies_it_by_name():
    assert verdicts(rules(deny=["Bash"], ask=["Read"]))["Read"] == "ask"
    assert verdicts(rules(ask=["Read"]), rules(deny=["Bash"]))["Read"] == "deny"
    assert verdicts(rules(deny=["Bash"], ask=["*", "Read(x)"], allow=["Read"]))["Read"] == "deny"
    assert verdicts({"approvals": {"Bash": "ask", "Read": "allow"}})["Read"] == "ask"
    assert "Read" not in verdicts(rules(ask=["Bash"], allow=["Read"]))


def test_applications_own_tool_is_not_under_the_rules_for_bash_whatever_its_name():
    assert judge(rules(deny=["Bash"])).verdict(call("Read", is_built_in=False)) == "allow"


def test_no_rule_for_bash_allows_typing_and_a_rule_on_commands_holds_for_it():
    assert verdicts(rules(ask=["Bash"], allow=["Bash", "Bash(*)"]))["BashInput"] == "ask"
    one = judge(rules(deny=["Bash(rm *)"]))
    assert [one.verdict(call("BashInput", text)) for text in ("rm x\n", "y\n", "f(1)\n")] == ["deny", "allow", "ask"]


def test_path_is_matched_from_the_workspace_with_its_dots_resolved():
    one = judge(rules(ask=["Bash"], allow=["Edit(src/*)"], deny=["Edit(*.env)", "Edit(src/gen)"]))
    expected = {
        **dict.fromkeys(["src/a.py", "./src/b/a.py", "/ws/src/a.py"], "allow"),
        **dict.fromkeys(["src/../a.py", "srcs/a.py", "/src/a.py", "SRC/a.py"], "ask"),
        **dict.fromkeys(["src/.env", "/etc/A.ENV", "src/x/../gen/a.py", "~/a.py"], "deny"),
    }
    assert {path: one.verdict(call("Edit", path)) for path in expected} == expected
    assert one.verdict(call("Write", "src/a.py")) == "ask"


@pytest.mark.parametrize(
    ("tool", "text", "offered"),
    [
        ("Bash", "git status -s && ls && git diff HEAD", ("Bash(git diff ...)",)),
        ("Bash", "rm -r build; make", ("Bash(rm -r build)", "Bash(make)")),
        ("Bash", "rm *.o", ()),
        ("Bash", "make > log", ()),
        ("Edit", "src/a.py", ("Edit(src/...)",)),
        ("Edit", "a.py", ("Edit(a.py)",)),
        ("BashInput", "y\n", ()),
    ],
)
def test_always_offers_narrow_rules_and_none_if_the_worker_asks(tool, text, offered):
    assert judge(GIT).suggestions(call(tool, text)) == offered
    assert judge(GIT, rules(ask=["Bash"])).suggestions(call(tool, text)) == ()


def test_two_sets_of_rules_combined_are_never_looser_than_either():
    chance = random.Random(1)
    pool = ["*", "B*", *TOOLS[:6], "Bash(git *)", "Bash(git push*)", "Edit(src/*)", "Edit(src/a)"]
    calls = [*map(call, TOOLS), call("Bash", "git push"), call("Bash", "git log"), call("Edit", "src/a")]
    calls += [call("BashInput", "git push\n"), call("Read", is_built_in=False)]

    def some():
        return rules(*(chance.sample(pool, chance.randint(0, most)) for most in (3, 1, 4)))

    for _ in range(300):
        old, new = some(), some()
        met = both(old, new)
        assert not loosened(old, old)
        for one in calls:
            verdict = judge(met).verdict(one)
            assert strictest(verdict, judge(old).verdict(one), judge(new).verdict(one)) == verdict, (old, new, one)


def test_comma_inside_a_rule_does_not_split_it():
    assert split_rules("Read, Bash(cut -d, -f1 *),Edit(a,b)") == ["Read", "Bash(cut -d, -f1 *)", "Edit(a,b)"]


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("Bash(ls", "one tool's name"),
        ("Bash()", "empty"),
        ("Bash(cd x && ls)", "a rule of its own"),
        ("refund(7)", "only rules for Bash"),
        ("Read($HOME/.ssh/*)", "in full"),
    ],
)
def test_rule_that_could_never_match_is_refused(rule, advice):
    assert advice in impossible_rules([rule])
