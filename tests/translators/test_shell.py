"""What is read from a command line, and that bash agrees."""

import random
import subprocess
import time

import pytest

from dawam.translators.policy.shell import read_line


@pytest.mark.parametrize(
    ("command", "parts"),
    [
        ("git   status\t-s", ["git status -s"]),
        ("a && b || c | d; e &\nf", ["a", "b", "c", "d", "e", "f"]),
        ("(a; b) && { c; }", ["a", "b", "c"]),
        ('a "$(b 1)" <(c)', ['a "$(b 1)" <(c)', "b 1", "c"]),
        ("a $HOME \"${USER}/é\" '; b' \\; *.py", ["a $HOME \"${USER}/é\" '; b' \\; *.py"]),
        ("CI=1 a 2>&1 >/dev/null # b", ["CI=1 a"]),
        ("a \\\n  b", ["a b"]),
    ],
)
def test_plain_line_is_split_into_its_commands(command, parts):
    line = read_line(command)
    assert (line.is_plain, [part.text for part in line.parts]) == (True, parts)


@pytest.mark.parametrize(
    "command",
    [
        *("a > x", "a >> x", "a < x", "a &> x", "a <<< x", "a <<'E'\nx\nE", "X=1; a", "a ${X:=1}", "a $((X=1))"),
        *("a `b`", "for x in 1; do a; done", "if a; then b; fi", "f() { a; }", "export X=1", "a \x1b[2J", "# a"),
    ],
)
def test_line_that_does_more_than_run_its_commands_is_read_but_is_not_plain(command):
    assert read_line(command).is_plain is False


@pytest.mark.parametrize(
    "command",
    [
        "a 'b",
        "a &&",
        "$X y",
        "$(a) y",
        "r* y",
        "X=$ a",
        "X=\\\n a b",
        "!'a'",
        "$'\\x61'",
        "a\\\nb",
        "a <<E\n$(b)\nE",
        "a " * 6000,
        "a;" * 300,
    ],
    ids=lambda command: command[:20],
)
def test_line_whose_programs_cannot_be_told_is_unreadable(command):
    assert read_line(command) is None


@pytest.mark.parametrize("piece", ["(", "$(", '"$(', "${", "<<E ", "[[ ", "a=(", "`", "\\", "\U0001f600", "a|"])
def test_long_broken_line_does_not_hold_up_the_workflow(piece):
    started = time.process_time()
    read_line(piece * (10_000 // len(piece)))
    assert time.process_time() - started < 1


PIECES = [
    *("aa", "bb", "cc", " aa", " bb ", "aa x", *" " * 6, ";", "; ", " && ", " || ", " | ", "\n", "\\\n", "\\", "#"),
    *("'", '"', "`", "$(", "(", ")", "{ ", "; }", "${X", "}", ":-", "$X", "X=", "$", "<(", "!", "\t", "\r", "é", "="),
    *(" > ", " 2>&1", " >/dev/null", "<<E\n", "<<'E'\n", "\nE", "\nE\n", "$(cc)", "`cc`", '"$(cc)"', "'x'", '"x"'),
]
RECORDER = 'command_not_found_handle() { printf "%s\\0" "$1" >> "$RAN"; }; PATH=$PWD; X=; eval -- "$1"; wait'


@pytest.mark.slow
def test_bash_runs_no_program_that_was_not_read_and_a_plain_line_writes_no_file(tmp_path):
    if subprocess.run(["bash", "-c", "((BASH_VERSINFO > 3))"], check=False).returncode:
        pytest.skip("needs bash 4")
    chance, folder, ran, plain = random.Random(1), tmp_path / "empty", tmp_path / "ran", 0
    folder.mkdir()
    for command in sorted({"aa" + "".join(chance.choices(PIECES, k=chance.randint(1, 7))) for _ in range(3000)}):
        if (line := read_line(command)) is None:
            continue
        ran.write_text("")
        subprocess.run(
            ["bash", "-c", RECORDER, "bash", command],
            cwd=folder,
            env={"RAN": str(ran)},
            input=b"",
            capture_output=True,
            check=False,
        )
        programs = {part.unquoted[0] for part in line.parts if part.words}
        assert set(ran.read_bytes().decode().split("\0")[:-1]) <= programs, command
        written = [path.unlink() for path in folder.iterdir()]
        assert not (line.is_plain and written), command
        plain += line.is_plain
    assert plain > 100
