"""A deploy changes the tools and the default prompt under an open session."""

import pytest
from pydantic import BaseModel, ConfigDict

from dawam import tool
from support.simulation import BUILT_IN, Simulation, call


def credit(version=1):
    def credit(amount: int, account: str = "main") -> str:
        """Credit an account."""

    return tool(version=version)(credit).translator


@tool(name="credit")
def renamed(amount: int, wallet: str = "main") -> str:
    """Credit a wallet."""


@tool(name="credit")
def stricter(amount: int, reason: str, account: str = "main") -> str:
    """Credit an account, with a reason."""


@tool(name="credit")
def wider(amount: int, account: str = "main", note: str = "") -> str:
    """Credit an account, perhaps with a note."""


class Lenient(BaseModel):
    model_config = ConfigDict(extra="ignore")
    amount: int
    wallet: str = "main"


@tool(name="credit")
def lenient(arguments: Lenient) -> str:
    """Credit a wallet, whatever else is given."""


AS_SHOWN = call("credit", amount=200, account="gift-card")


def started(**settings):
    session = Simulation(unopened=True)
    session.deploy(credit(), system_prompt="The old default.", max_turns=7)
    session.send("Do the task", settings=settings)
    return session


@pytest.mark.parametrize("new", [renamed.translator, stricter.translator, lenient.translator, credit(version=2)])
@pytest.mark.parametrize("input_meanwhile", [False, True])
def test_call_by_the_old_definition_is_not_faulted_and_the_next_request_has_the_new(new, input_meanwhile):
    session = started()
    session.deploy(new)
    if input_meanwhile:
        session.send("Meanwhile")
    (stale,) = session.model_calls(AS_SHOWN)
    assert "no fault of yours" in session.last_request.results[stale] and not session.starts
    assert session.last_request.context.tools == (new.definition,)


def test_call_that_fits_both_definitions_runs():
    session = started()
    session.deploy(wider.translator)
    assert session.model_calls(AS_SHOWN) == session.running


def test_next_input_takes_up_new_tools_and_the_new_default_prompt_and_nothing_else():
    session = started(context={"tenant": "acme"}, approvals={"credit": "ask"})
    session.model_says("Done.")
    defaults = {"model": "test:second", "max_turns": 99, "effort": "high", "context": "other", "approvals": {}}
    session.deploy(renamed.translator, *BUILT_IN, system_prompt="The new default.", **defaults)
    session.send("Next")
    before, after = session.requests
    assert [one.name for one in after.context.tools] == ["credit", "Bash", "Cancel", "ViewImage"]
    assert after.settings == before.settings.model_copy(update={"system_prompt": "The new default."})
    session.send("And again")
    assert len(session.items("deploy")) == 1


@pytest.mark.parametrize("prompt", ["My own.", "The old default."])
def test_own_prompt_and_own_list_of_tools_stay(prompt):
    session = started(system_prompt=prompt, tools=["credit"])
    session.model_says("Done.")
    session.deploy(renamed.translator, *BUILT_IN, system_prompt="The new default.")
    session.resume()
    session.send("Next")
    assert session.last_request.context.system.startswith(prompt)
    assert session.last_request.context.tools == (renamed.translator.definition,)


def test_operation_of_a_tool_that_is_no_longer_exposed_may_not_start():
    session = started()
    session.model_calls(AS_SHOWN)
    (operate,) = session.step_loop.under_way.values()
    session.deploy(*BUILT_IN)
    assert not session.step_loop.permissions(operate).may_start
