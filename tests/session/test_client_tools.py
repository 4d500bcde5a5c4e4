"""Tools that a sender runs itself."""

import pytest

from dawam import tool
from dawam.session.subagents.inheritance import inheritance
from dawam.translators.tools.in_workflow import AgentTranslator
from support.simulation import Simulation, call

PAINT = {"client_tools": [{"name": "paint"}]}


def offered(session):
    return [one.name for one in session.state.configuration.tools if one.client]


def test_a_call_waits_for_its_result_with_no_activity():
    session = Simulation()
    session.send("Make it blue", overrides=PAINT)
    (call_id,) = session.model_calls(call("paint", colour="blue"))
    session.roll_over()
    assert ([one.waits_for for one in session.status.running_calls], session.step_loop.under_way) == (["client"], {})
    session.control("result", call_id=call_id, text="painted")
    assert session.last_request.results == {call_id: "painted"}


@pytest.mark.parametrize("where", ["settings", "overrides"])
@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([{"name": "Bash"}], "the worker has a tool named 'Bash'"),
        ([{"name": "a"}, {"name": "a"}], "two tools have one name"),
        ([{"name": "a", "route": ["server", "tool"]}], "route"),
        ([{"name": "a", "parameters": {"type": "string"}}], "JSON Schema"),
        ([{"name": "a", "description": "x" * 100_000}], "bytes of JSON"),
    ],
)
def test_an_input_with_a_wrong_tool_is_rejected(where, tools, cause):
    session = Simulation()
    session.send("Hi")
    session.model_says("Hello")
    session.send("Go", id="a", **{where: {"client_tools": tools}})
    state, text = session.answer("a")
    assert (state, cause in text) == ("rejected", True)


def test_a_tool_that_a_deploy_brings_takes_its_name_back():
    session = Simulation()
    session.send("Hi", settings=PAINT)
    session.model_says("Hello")
    assert offered(session) == ["paint"]
    session.deploy(tool(name="paint")(lambda: None).translator)
    session.send("Again")
    (call_id,) = session.model_calls(call("paint"))
    assert (offered(session), call_id in session.running) == ([], True)


def test_restrictions_hold_for_them():
    session = Simulation(policy={"*": "ask"})
    session.send("Go", overrides=PAINT)
    session.model_calls(call("paint"))
    assert [one.tool for one in session.status.pending_approvals] == ["paint"]
    limited = Simulation(tools=["Bash"])
    limited.send("Go", overrides=PAINT)
    assert offered(limited) == []
    assert "leaves it out" in limited.items("settings")[-1].warnings[0]


def test_a_child_does_not_inherit_them():
    session = Simulation(AgentTranslator())
    session.send("Go", overrides=PAINT | {"effort": "low"})
    (call_id,) = session.model_calls(call("Agent", task="Look"))
    settings, _ = inheritance(session.state, "s", call_id)
    assert (settings["effort"], "client_tools" in settings) == ("low", False)
