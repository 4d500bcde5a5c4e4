"""A botched call goes back to the model as an error, and limits end a task but not the session."""

import json

import pytest

from dawam.session.context.messages import Usage
from dawam.session.coordinator import MAX_CORRECTIONS
from support.simulation import call, working


@pytest.mark.parametrize(
    ("botched", "told"),
    [
        (call("Bash", "{"), "not a JSON object"),
        (call("Bash", '["ls"]'), "not a JSON object"),
        (call("Bash", '{"command": "ls", "timeout": NaN}'), "not a JSON number"),
        (call("Bash", '{"command":' + "[" * 5000), "nested more than"),
        (call("Bash", ""), "command: Field required"),
        (call("Bash", cmd="ls"), "cmd: Extra inputs"),
        (call("Bash", command=7), "command: Input should be a valid string"),
        (call("Bash", command="ls", timeout=-1), "timeout:"),
        (call("Bash", command="rm a\0b"), "NUL"),
        (call("Bash", command="rm a\ud83d"), "Invalid arguments"),
        (call("Browse", page="x"), "Unknown tool 'Browse'. Available: Bash."),
        (call("ViewImage", path="a.png"), "Unknown tool 'ViewImage'. Available: Bash."),
        (call("", ""), "Unknown tool ''"),
        (call("functions.Bash <|x|>" * 9, command="ls"), "Unknown tool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_botched_call_runs_nothing_and_the_model_is_told_at_once(botched, told):
    session = working(tools=["Bash"])
    (call_id,) = session.model_calls(botched)
    assert not session.starts and session.items("call")[0].operations is None
    assert told in session.last_request.results[call_id]
    assert session.last_request.messages[-1].is_error


def test_bad_json_stays_in_the_log_and_is_sent_back_as_good_json(session):
    session.model_calls(call("Bash", "{"))
    assert session.items("response")[0].calls[0].arguments == "{"
    assert json.loads(session.last_request.replies[0].calls[0].arguments) == {"invalid_arguments": "{"}


def test_botched_call_does_not_stop_its_neighbour(session):
    _, good = session.model_calls(call("Bash", "{"), "ls")
    assert session.running == [good] and not session.asking


@pytest.mark.parametrize(("stop", "told"), [("length", "cut off"), ("refusal", "provider stopped")])
def test_calls_of_an_unfinished_reply_never_run(session, stop, told):
    (call_id,) = session.model_calls("rm -r build", stop=stop)
    assert not session.starts and told in session.last_request.results[call_id]


@pytest.mark.parametrize(("stop", "told"), [("length", "output limit"), ("refusal", "refused")])
def test_unfinished_reply_with_no_text_is_a_failure(session, stop, told):
    session.model_says("", stop=stop)
    state, text = session.answer("task")
    assert state == "failed" and told in text


def test_blank_reply_is_left_out_of_later_requests(session):
    session.model_says(" ")
    session.send("Hello?")
    assert not session.last_request.replies


def test_turn_limit_settles_the_input_and_continue_gets_as_many_turns_again():
    session = working(max_turns=2)
    for input_id in "task", "again":
        session.control("continue", id=input_id)
        session.finish(*session.model_calls("ls"))
        session.finish(*session.model_calls("ls"))
        state, text = session.answer(input_id)
        assert state == "limit" and "max_turns" in text
    assert (len(session.requests), session.status.state) == (4, "idle")


def test_answer_on_the_last_turn_is_an_answer():
    session = working(max_turns=1)
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.")


@pytest.mark.parametrize(
    ("name", "budget", "spent"),
    [
        ("max_tokens", 100, {"usage": Usage(input_tokens=50, output_tokens=10)}),
        ("max_tokens", 100, {"tokens": 60}),
        ("max_cost", 1, {"cost": 0.6}),
    ],
)
def test_spent_budget_stops_every_input_until_it_is_raised(name, budget, spent):
    session = working(**{name: budget})
    for _ in range(2):
        session.finish(*session.model_calls("ls", **spent))
    for input_id in "task", session.send("More"):
        state, text = session.answer(input_id)
        assert state == "limit" and f"raise {name}" in text
    session.control("settings", settings={name: budget * 2})
    session.control("continue")
    assert session.asking and session.last_request.user_texts[-1] == "More"


def test_time_budget_ends_the_request_and_starts_anew_with_each_input():
    session = working(max_seconds=30)
    session.advance(seconds=31)
    assert (session.answer("task")[0], session.asking) == ("limit", False)
    session.control("continue")
    session.advance(seconds=29)
    assert session.asking


def test_cost_is_unknown_once_any_turn_is_unpriced(session):
    session.finish(*session.model_calls("ls", usage=Usage(input_tokens=7, output_tokens=3), cost=0.5))
    assert (session.status.usage.input_tokens, session.status.usage.cost) == (7, 0.5)
    session.model_says("Done.")
    assert session.status.usage.cost is None


SCHEMA = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}


@pytest.mark.parametrize("reply", ['{"total":7}', ' ```json\n{"total": 7}\n```\n', '```json\r\n{"total": 7}\r\n```'])
def test_answer_that_meets_the_schema_costs_one_request(reply):
    session = working(output_schema=SCHEMA, tools=[])
    session.model_says(reply)
    assert (session.answer("task"), len(session.requests)) == (("answered", '{"total": 7}'), 1)
    assert json.dumps(SCHEMA) in session.last_request.context.system


@pytest.mark.parametrize(("reply", "told"), [("Seven", "not JSON"), ('{"total": "7"}', "$.total")])
def test_answer_that_misses_the_schema_is_corrected(reply, told):
    session = working(output_schema=SCHEMA)
    session.model_says(reply)
    assert told in session.last_request.messages[-1].text
    session.model_says('{"total": 7}')
    assert session.answer("task") == ("answered", '{"total": 7}')


def test_corrections_are_bounded_for_each_input():
    session = working(output_schema=SCHEMA)
    for input_id in "task", "second":
        session.send("Again", id=input_id)
        for _ in range(MAX_CORRECTIONS + 1):
            session.model_says("{}")
        state, text = session.answer(input_id)
        assert state == "failed" and "'total' is a required property" in text


def test_reply_that_only_waits_is_not_held_to_the_schema():
    session = working(output_schema=SCHEMA)
    session.model_calls("sleep 600", call("Missing"))
    session.advance(seconds=2)
    session.model_says("Waiting.")
    assert not session.items("note")


@pytest.mark.parametrize("reference", ["#/$defs/missing", "urn:missing", "#"])
def test_schema_that_cannot_be_applied_fails_the_input(reference):
    session = working(output_schema={"$ref": reference})
    while session.asking:
        session.model_says("{}")
    state, text = session.answer("task")
    assert state == "failed" and "cannot be applied" in text


def test_input_that_comes_while_an_answer_is_checked_gets_its_own_turn():
    session = working(output_schema=SCHEMA)
    session.slow_worker = True
    session.model_says('{"total": 7}')
    second = session.send("And now?")
    assert not session.asking
    session.worker_answers()
    assert (session.answer("task")[0], session.answer(second)[0], session.asking) == ("answered", "pending", True)
