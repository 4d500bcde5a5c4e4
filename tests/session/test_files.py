"""Which answer gets a tool's file, and which runs store an input's files."""

import json

import pytest

from dawam.session.calls.operations import Outcome
from dawam.session.files import StoredFile
from dawam.session.inputs import inbox
from dawam.session.inputs.pending import awaits_storing
from dawam.session.state import State
from support.simulation import call, working

REPORT = Outcome(output="ok", files=[StoredFile(name="a.csv", media_type="text/csv", size=1, chunks=["blobs/a"])])


def files_of_answers(session):
    return [[file.name for file in answer.files or ()] for answer in session.items("answer")]


def test_file_of_a_call_that_outlasts_its_input_goes_to_the_next_answer():
    session = working()
    (slow,) = session.model_calls(call("ViewImage", path="a.png"))
    session.send("And?")
    session.advance(seconds=1)
    session.model_fails()
    session.end(slow, REPORT)
    session.roll_over()
    session.send("Try again")
    session.model_says("Here it is")
    session.send("Thanks")
    session.model_says("Welcome")
    assert files_of_answers(session) == [[], ["a.csv"], []]


@pytest.mark.parametrize(("version", "is_stored"), [(2, False), (3, True)])
def test_replay_adds_no_prefetch_for_a_file_that_an_earlier_release_rejected(version, is_stored):
    parts = [{"type": "image", "data": ""}, {"type": "file", "name": "a", "data": ""}]
    incoming = inbox.read(json.dumps({"id": "a", "type": "external-input", "payload": parts}))
    assert awaits_storing(State(), incoming, version) == is_stored
