"""Keeps Dawam's own command from making a person's decision for a model that has come to run it."""

from dawam.activities.sandbox.process_setup import is_model_command
from dawam.session.errors import UsageError


def require_a_person(what: str) -> None:
    if is_model_command():
        raise UsageError(f"only a person may {what}, and a model has started this command. Ask the user to do it")
