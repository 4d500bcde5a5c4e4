"""Telling whether something is piped in, without taking it."""

import os
import sys

import pytest

from dawam.frontends.cli.arguments.message import message_text
from dawam.session.errors import UsageError


@pytest.fixture
def send(monkeypatch, capsys):
    """Gives the message, whether --stdin was named, and what is left on stdin."""

    def send(source, argument="Review", *, stdin=False, then=lambda: None):
        with open(source) as file:  # noqa: PTH123
            monkeypatch.setattr(sys, "stdin", file)
            text = message_text(argument, stdin=stdin)
            then()
            return text, "--stdin" in capsys.readouterr().err, file.read()

    return send


def pipe(data):
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    return reader


def test_unread_pipe_or_file_is_named_and_left_whole(send, tmp_path):
    (tmp_path / "diff").write_text("a diff")
    assert send(pipe(b"a diff")) == send(tmp_path / "diff") == ("Review", True, "a diff")


def test_pipe_of_a_slow_command_is_named_without_waiting_for_it(send):
    reader, writer = os.pipe()
    assert send(reader, then=lambda: os.close(writer)) == ("Review", True, "")


def test_nothing_is_said_of_an_empty_stdin(send, tmp_path):
    (tmp_path / "empty").touch()
    assert send(pipe(b"")) == send(os.devnull) == send(tmp_path / "empty") == ("Review", False, "")


@pytest.mark.parametrize(("argument", "text"), [("Review", "Review\n\na diff"), ("-", "a diff"), (None, "a diff")])
def test_stdin_that_is_asked_for_follows_the_argument(send, argument, text):
    assert send(pipe(b"\xef\xbb\xbfa diff"), argument, stdin=True) == (text, False, "")


def test_stdin_that_is_asked_for_must_not_be_empty(send):
    with pytest.raises(UsageError, match="stdin is empty"):
        send(pipe(b"\n"), stdin=True)
