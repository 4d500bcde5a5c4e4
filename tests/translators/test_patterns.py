"""How far "always" reaches, and that an `ask` or `deny` holds however a command or a path is spelt."""

import time

import pytest

from dawam.session.calls.operations import Work
from dawam.translators.policy.call import PlannedCall
from dawam.translators.policy.decision import Judge, Source


def call(tool, text, workspace="/home/me/ws"):
    arguments = {"command" if tool == "Bash" else "path": text}
    return PlannedCall(tool, True, [Work(type="test", input=arguments)], workspace)


def judge(approvals, allow=()):
    return Judge(Source({}), {"approvals": approvals, "allow": list(allow)})


def having(verdict, one, tool, texts):
    return [text for text in texts if one.verdict(call(tool, text)) == verdict]


ASK = {"Bash": "ask"}


@pytest.mark.parametrize(
    ("tool", "approved", "runs", "asked"),
    [
        (
            "Bash",
            "git diff",
            ["git diff --stat HEAD~1 -- src", "git diff main..dev", "git diff /home/me/ws/a"],
            [
                *("git diff --output=f", "git diff --output f", "git diff --outp=f", "git diff '--output=f'"),
                *("git diff --ext-diff", "git diff --no-index a b", "git diff /etc/passwd a", "git diff ../a b"),
                *("git diff $X", "git diff *", "git diff {--output=f,}", "git -c core.pager=x diff", "git diff -Of"),
            ],
        ),
        ("Bash", "git log -3", ["git log --oneline -n 5"], ["git log --output=f", "git log -p --ext-diff"]),
        ("Bash", "git commit -m a", ["git commit -am 'Fix it'"], ["git commit --amend", "git commit -F f"]),
        ("Bash", "pytest", ["pytest -xq t/a.py::b"], ["pytest --basetemp=src", "pytest -p x", "pytest @f"]),
        ("Bash", "cat a", ["cat -n src/b *.py"], ["cat .*", "cat ~/k", "cat /etc/passwd", "cat a/../../k", "cat .env"]),
        ("Bash", "grep a b", ["grep -rn 'a.*b' ."], ["grep -f/etc/passwd a", "grep -r a /", "grep -R a ."]),
        ("Bash", "cd src && ls", ["cd /home/me/ws; ls -la"], ["cd; ls", "cd ..; ls", "cd -; ls", "ls /home/me/ws2"]),
        ("Bash", "go test ./...", ["go test -v ./a"], ["go test -exec x", "go test -o f"]),
        ("Bash", "npm test", [], ["npm test --script-shell=x", "npm test -- -u", "npm test out"]),
        ("Bash", "git diff --output=a", [], ["git diff --output=b"]),
        ("Bash", "sort a", [], ["sort a -o b", "sort b"]),
        ("Bash", "find . -name a", [], ["find . -name a -delete"]),
        ("Bash", "rg a", [], ["rg a --pre x"]),
        ("Edit", "src/a.py", ["src/b/c.py"], ["src/.env", "src/b/.git/config", "src/../a.py"]),
        ("Write", ".github/a.md", [], [".github/workflows/a.yml"]),
        ("Read", "/etc", [], ["/etc/passwd"]),
        ("Read", "..", [], ["../.ssh/id", "a"]),
    ],
)
def test_always_covers_only_what_is_like_the_call(tool, approved, runs, asked):
    after = judge(ASK, judge(ASK).suggestions(call(tool, approved)))
    assert having("allow", after, tool, [approved, *runs, *asked]) == [approved, *runs]


@pytest.mark.parametrize(
    "command", ['make "$(cat f)"', "make $_", "rm ?", "cat f | sh", "cat f | python", "ls | xargs rm", "cd .. && make"]
)
def test_always_is_not_offered_for_a_command_that_could_do_something_else_next_time(command):
    assert judge(ASK).suggestions(call("Bash", command)) == ()


def test_always_lifts_an_ask_for_the_one_command_in_which_it_was_found():
    assert judge({"Bash(git push*)": "ask"}).suggestions(call("Bash", "git -C . push")) == ("Bash(git -C . push)",)


@pytest.mark.parametrize(
    ("rule", "verdict"), [("git diff ...", "ask"), ("git diff *", "allow"), ("git diff:*", "allow"), ("git ...", "ask")]
)
def test_star_allows_any_arguments_and_three_dots_only_harmless_ones(rule, verdict):
    assert judge(ASK, [f"Bash({rule})"]).verdict(call("Bash", "git diff --output=f")) == verdict


@pytest.mark.parametrize(("rule", "verdict"), [("src/...", "ask"), ("src/*", "allow")])
def test_star_allows_hidden_files_and_three_dots_do_not(rule, verdict):
    assert judge(ASK, [f"Edit({rule})"]).verdict(call("Edit", "src/.env")) == verdict


@pytest.mark.parametrize(("tool", "rule", "text"), [("Bash", "cat ...", "cat /etc/a"), ("Edit", "src/...", "src/.env")])
def test_three_dots_in_a_denial_stand_for_anything(tool, rule, text):
    assert judge({f"{tool}({rule})": "deny"}).verdict(call(tool, text)) == "deny"


COMMANDS = {
    "git push*": (
        [
            *("git -C . push", "git -c a=b -c c=d --no-pager push origin", "git --git-dir .git push", "git 'pu'sh"),
            *("git $X", 'git "$(echo push)"', "git p{ush,}", "git pus?", "git -C $X status", 'git "$@"', "git-push"),
            *("git -c alias.p=push p", "echo push | xargs git", "sudo -u me env A=1 /usr/bin/git -C . push"),
            "GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=alias.p GIT_CONFIG_VALUE_0=push git p",
            *("git submodule foreach git push", "git rebase -x 'git push' main", "uv run git push", 'git $"push"'),
        ],
        [
            *("git commit -m push", "git -C . commit -m 'git push'", "git stash push", "git log --grep push"),
            *('git -C "$DIR" status', 'git commit -m "$(date)"', "git add *.py $X", "git --no-pager log push"),
            *("echo git push", "git -c user.name=a commit", "git -c core.pager=cat log", "ls | xargs git add"),
        ],
    ),
    "rm *": (
        [
            *(f"env {'A=1 ' * 50}rm x", f"{'nohup ' * 30}rm x", "timeout -s KILL 5 nice -n 1 rm x", "\\rm x", "RM x"),
            *("command rm x", "exec -a b rm x", "sh -c 'rm x'", "bash -eo pipefail -lc 'ls; rm x'", "eval rm x"),
            *("eval 'r''m x'", 'sh -c "$X"', 'eval "$(cat f)"', "sudo $X", 'env "$X" x', "env -S 'rm x'", "env -Srm x"),
            *("echo 'rm x' | sh", "bash <<< 'rm x'", "bash <<'E'\nrm x\nE", "source <(echo rm x)", "env A=$X ls"),
            *("find . -exec rm {} +", "find . -exec ls {} \\; -execdir rm {} \\;", "find /bin -exec {} x \\;"),
            *("ls | xargs -n 1 rm", "ls | xargs -I% sh -c %", "ls | xargs env", "ls | xargs -I X X x", "busybox rm x"),
            *("watch 'A=1 rm x'", "su -c'rm x'"),
            *("trap 'rm x' EXIT", "watch -n 1 'rm x'", "su me -c 'rm x'", "flock f -c 'rm x'", "env /bin/r? x"),
            *("sh -c 'sh -c \"sudo rm x\"'", "sh -c 'echo rm x | sh'", "cat f | bash -s x", "alias a=rm", "time rm x"),
            *("git -c core.pager='rm x' log", "cat f | sudo -s", "env 'a b=1' rm x", "timeout -v 5 rm x"),
        ],
        [
            *("echo rm x", "git rm x", "grep -r rm .", "command -v rm", "sudo echo rm x", "timeout 5 grep rm f"),
            *("env | grep A", 'env A="$B" make', "sh -c 'echo rm x'", "bash build.sh rm", 'bash "$DIR/a.sh"', "bash"),
            *("find . -name rm", 'find "$DIR" -name *.py', "find . -exec grep rm {} +", "ls | xargs grep rm"),
            *(
                "ls | xargs -I {} cp {} d",
                "ls | xargs",
                "source .venv/bin/activate",
                "[ -f a ] && ls $X",
                "uv run pytest",
            ),
            *("find . -exec sh -c 'wc \"$1\"' _ {} \\;", "bash --version | head", "trap - EXIT", "cat a | bash b.sh"),
            *("find . -print0 | xargs -0 grep -l 'a b'", "time -p git commit -m 'rm x'", "xargs -0 wc -l < f"),
        ],
    ),
    "npm publish:*": (["npm --prefix x publish", "npm -w a --silent publish --tag b"], ["npm run publish-docs"]),
    "git push --force*": (["git push origin --force", "git -C . push --forc", "git push $X"], ["git push origin"]),
    "rm -rf *": (["rm -fr x", "rm -r -f x", "rm x -rf"], ["rm -r x", "rm x"]),
    "docker compose down": (["docker --context a compose -f b down"], ["docker compose up down"]),
}


@pytest.mark.parametrize("policy", ["ask", "deny"])
@pytest.mark.parametrize("pattern", COMMANDS)
def test_ask_or_deny_on_a_command_holds_in_disguise_and_spares_ordinary_commands(policy, pattern):
    one, (held, spared) = judge({f"Bash({pattern})": policy}), COMMANDS[pattern]
    assert (having("allow", one, "Bash", held), having(policy, one, "Bash", spared)) == ([], [])


def test_denial_says_when_the_rule_could_not_tell():
    one = judge({"Bash(git push*)": "deny"})
    assert ["cannot tell" in one.why_denied(call("Bash", line)) for line in ("git $X", "git -C . push")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("piece", ["sudo -a ", "eval ", "xargs -I a ", "find -exec ", "git -a $X ", "env -S ", "a; "])
def test_long_chain_of_wrappers_does_not_hold_up_the_workflow(piece):
    started = time.process_time()
    judge({"Bash(git a b c *)": "deny"}).verdict(call("Bash", piece * (9000 // len(piece))))
    assert time.process_time() - started < 1


@pytest.mark.parametrize("policy", ["ask", "deny"])
@pytest.mark.parametrize(
    ("pattern", "held", "spared"),
    [
        (".env", [".env", "api/.env", "../other/.ENV", ".env/a"], ["a.env", ".envrc"]),
        ("./.env", [".env", "api/.env"], ["env"]),
        ("/keys/**", ["keys/k", "keys/a/k", "/keys/k"], ["api/keys/k", "keys2/k"]),
        ("//etc/passwd", ["/etc/passwd"], ["etc/passwd"]),
        ("~/.ssh/*", ["/home/me/.ssh/id", "../.ssh/id", "~/.ssh/id"], ["ssh/id"]),
        ("secrets/", ["secrets/a", "api/secrets/a/b"], ["secrets.py"]),
        ("a/**/b/**/c", ["a/b/c", "a/x/b/c", "a/b/x/y/c"], ["a/xb/c"]),
        ("**/*.{pem,key}", ["a.pem", "x/a.key", "/etc/a.pem"], ["a.py"]),
        ("id_[rd]s?", ["x/id_rsa", "id_[rd]s?"], ["id_xsa"]),
        ("../shared", ["/home/me/shared/a"], ["shared/a"]),
        ("me", ["me/a"], ["a"]),
        ("café", ["cafe\u0301"], ["cafe"]),
    ],
)
def test_ask_or_deny_on_a_path_takes_the_widest_of_its_readings(policy, pattern, held, spared):
    assert having(policy, judge({f"Read({pattern})": policy}), "Read", held + spared) == held


@pytest.mark.parametrize(
    ("rule", "tools"),
    [
        *((rule, ["Edit", "Write"]) for rule in ("Edit(a)", "Write(a)", "Edit")),
        *((rule, ["Read", "ViewImage"]) for rule in ("Read(a)", "Read")),
    ],
)
def test_deny_on_a_path_holds_for_each_tool_that_does_the_same_to_it(rule, tools):
    one, calls = judge({rule: "deny"}), [call(tool, "a") for tool in ("Read", "Edit", "Write", "ViewImage")]
    assert [each.tool for each in calls if one.verdict(each) == "deny"] == tools
    assert [each.tool for each in calls if one.judged_path(each)] == (tools if "(" in rule else [])


@pytest.mark.parametrize(
    ("pattern", "path"), [("a.py", "src/a.py"), ("/src/**", "src/a"), ("a?", "ab"), ("~/a", "/home/me/a")]
)
def test_allow_on_a_path_has_only_its_narrow_reading(pattern, path):
    assert judge(ASK, [f"Edit({pattern})"]).verdict(call("Edit", path)) == "ask"
