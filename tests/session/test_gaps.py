"""What is still known of the items beyond a gap."""

from dawam.session.log.gaps import Loss
from support.simulation import working


def test_queued_inputs_keep_their_ids_and_only_plain_text_is_told_to_the_model():
    session = working()
    before = len(session.log)
    plain = session.send("Then deploy", delivery="queue")
    staff = session.send("As staff", delivery="queue", settings={"context": "staff"})
    wrong = session.send("Mistyped", delivery="queue", settings={"tools": ["Nothing"]})
    assert session.answer(wrong)[0] == "rejected"
    loss = Loss.of(session.log[before:], ())
    assert {one: answer.state for one, answer in loss.answers.items()} == {plain: "stopped", staff: "stopped"}
    assert loss.recap == "- The user said: Then deploy"


def test_queued_text_that_has_joined_is_told_once():
    session = working()
    session.send("Then deploy", delivery="queue")
    session.model_says("Done.")
    assert Loss.of(session.log, ()).recap.count("Then deploy") == 1
