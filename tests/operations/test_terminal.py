"""Output means what a terminal would show."""

import time

import pytest

from dawam.activities.tools.bash.terminal import Screen

REDRAWN = [
    ("10%\r20%\r100%\n", "100%\n"),
    ("abcdef\rXY\n", "XYcdef\n"),
    ("10%\r100%\r\nnext\r", "100%\nnext"),
    ("working\r       \rok\n", "ok\n"),
    ("loading...\r          \r>>> ", ">>> "),
    ("wait |\b/\b-\b \bok\n", "wait ok\n"),
    ("N\bNA\bA _\bx\n", "NA x\n"),
    ("long frame\r\x1b[Kshort\n", "short\n"),
    ("long frame\x1b[2K\x1b[1Gshort\n", "short\n"),
    ("abcdef\x1b[3D\x1b[1K\n", "    ef\n"),
    ("warn\na 1\nb 1\n\x1b[2Aa 2\nb 2\n\x1b[2F\x1b[Ja 3\n", "warn\na 3\n"),
    ("a 1\nb 1\nc 1\n\x1b[2A\x1b[2K\rb 2\x1b[2B\rend\n", "a 1\nb 2\nc 1\nend\n"),
    ("a\nb\n\x1b[1A\x1b[2K\x1b[1A\x1b[2Kc\n", "c\n"),
    ("n: \x1b71\x1b82\x1b[s3\x1b[u4\n", "n: 24\n"),
    ("\x1b[1;31mred\x1b[0m \x1b[38:5:1mtoo\x1b(B\x1b[m\x0f\x1b[K\x1b[?25l\a\n", "red too\n"),
    ("\x1b]0;title\a\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\\x1bPq1\x1b\\\n", "link\n"),
    ("old\nolder\n\x1b[2J\x1b[3J\x1b[Hnew\n", "new\n"),
    ("old\n\x1bcnew\x1b[2;3Hx\n", "new\n  x\n"),
    ("kept\n\x1b[?1049h\x1b[Hmenu\x1b[?1049lafter\n", "kept\nafter\n"),
    ("abcd\x1b[3D\x1b[P\x1b[2@XY\x1b[X\n", "aXY d\n"),
    ("a\nb\nc\n\x1b[2A\x1b[M\x1b[Lx\x1b[2E", "a\nx\nc\n"),
    ("日本語 10%\b\b\b99%\rab\n", "ab本語 99%\n"),
    ("日本\ra\n", "a 本\n"),
    ("e\u0301e\u0301x\rab\n", "abx\n"),
    ("a\tb\rc\n", "c\tb\n"),
    ("0123456789\r\tX\n", "01234567X9\n"),
    ("\x1b[999999999A\x1b[999999999Dx\n", "x\n"),
]
PLAIN = ["a\tb\t\n\n\tc  \n  ", "x" * 5000 + "\n" + "日本語😀e\u0301" * 500, "\x0c\0\udcff\n" * 99, "a" + "日\t" * 99]


def show(text, is_terminal, piece=10**9):
    screen, data = Screen(is_terminal=is_terminal), text.encode(errors="surrogateescape")
    for start in range(0, len(data), piece):
        screen.feed(data[start : start + piece])
    return screen.shown().decode(errors="surrogateescape")


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize(("printed", "shown"), [*REDRAWN, *((text, text) for text in PLAIN)], ids=lambda t: t[:20])
def test_output_is_read_as_a_terminal_shows_it_however_it_arrives(printed, shown, is_terminal):
    assert show(printed, is_terminal) == show(printed, is_terminal, piece=1) == shown


def test_plain_lines_keep_their_crlf_unless_they_went_to_a_terminal():
    assert show("a\r\nb\r\n1\r2\n", False) == show("a\r\nb\r\n1\r2\n", False, piece=1) == "a\r\nb\r\n2\n"
    assert show("a\r\nb\r\n", True) == "a\nb\n"


def test_program_that_counts_the_wrapped_rows_of_its_terminal_erases_no_more_than_it_drew():
    assert show("warning\n" + "x" * 200 + "\n\x1b[2A\x1b[Jdone\n", True) == "warning\ndone\n"


def test_any_number_of_rows_can_be_redrawn_in_a_pipe():
    assert show("warning\n" + "old\n" * 100 + "\x1b[100A" + "new\n" * 100, False) == "warning\n" + "new\n" * 100


@pytest.mark.parametrize("is_terminal", [False, True])
def test_one_long_line_with_many_sequences_takes_no_quadratic_time(is_terminal):
    began = time.process_time()
    assert show(("\x1b[31m\x1b[Ké" + "x" * 99) * 20_000, is_terminal) == ("é" + "x" * 99) * 20_000
    assert time.process_time() - began < 3
