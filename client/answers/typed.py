"""Answers in the shape of a pydantic model.

Only the class knows what it accepts, and a worker does not have it. So the worker shows the model the schema and has
the answer corrected until it is JSON. The class is applied here, and its corrections are sent as further inputs. Their
ids follow from the first input's, so a retry finds them in the log and sends none anew.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, PydanticUserError, ValidationError

from dawam.session.coordinator import CORRECTION, MAX_CORRECTIONS
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.state import Answer
from dawam.session.record import explain
from dawam.session.text import clean, digest
from dawam.session.turns.output_schema import CHECKED_BY_SENDER

ModelT = TypeVar("ModelT", bound=BaseModel)


class TypedAnswer(Answer, Generic[ModelT]):
    output: ModelT | None = None
    """None unless the state is `answered`."""


def schema_of(output: type[BaseModel]) -> dict[str, Any]:
    if not (isinstance(output, type) and issubclass(output, BaseModel)):
        raise UsageError(f"output must be a pydantic model class, not {output!r}")
    try:
        return output.model_json_schema() | {CHECKED_BY_SENDER: True}
    except PydanticUserError as error:
        raise UsageError(f"output: {output.__name__} has no JSON Schema: {error.message}") from None


async def ask_typed(
    message: inbox.ExternalInput, output: type[ModelT], ask: Callable[[inbox.ExternalInput], Awaitable[Answer]]
) -> TypedAnswer[ModelT]:
    """The message has the schema among its overrides already."""
    answer, corrections = await ask(message), 0
    while answer.state == "answered":
        try:
            return TypedAnswer(state="answered", text=answer.text, output=output.model_validate_json(answer.text))
        except ValidationError as error:
            problem = clean(explain(error))
        if corrections == MAX_CORRECTIONS:
            return TypedAnswer(state="failed", text=f"the answer is no {output.__name__}: {problem}")
        corrections += 1
        answer = await ask(
            inbox.ExternalInput(
                id=f"correction-{corrections}-{digest(message.id)}",
                payload=CORRECTION.format(problem),
                overrides=_with_own_context(message),
                interim=message.interim,
            )
        )
    return TypedAnswer(**dict(answer))


def _with_own_context(message: inbox.ExternalInput) -> dict[str, Any]:
    """Another sender may have changed the session's context since the input set it."""
    settings = message.settings or {}
    return {name: settings[name] for name in ("context", "workspace") if name in settings} | (message.overrides or {})
