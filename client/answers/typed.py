"""Answers that are instances of a pydantic model.

Only the class can fully validate an answer, and the worker does not have the class. So the worker shows the model the
schema, and asks for corrections only until the answer is JSON. The client validates it with the class, and sends any
further corrections as new inputs. Their ids are derived from the first input's id, so a retry finds them in the log and
causes no new requests to the model.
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
    """Ask, and send corrections until the answer validates. The message's overrides already have the schema."""
    answer, corrections = await ask(message), 0
    files = answer.files
    while answer.state == "answered":
        try:
            valid = output.model_validate_json(answer.text)
            return TypedAnswer(state="answered", text=answer.text, files=files, output=valid)
        except ValidationError as error:
            problem = clean(explain(error))
        if corrections == MAX_CORRECTIONS:
            why = f"the answer is not a valid {output.__name__}: {problem}"
            return TypedAnswer(state="failed", text=why, files=files)
        corrections += 1
        answer = await ask(
            inbox.ExternalInput(
                id=f"correction-{corrections}-{digest(message.id)}",
                payload=CORRECTION.format(problem),
                overrides=_with_own_context(message),
                interim=message.interim,
            )
        )
        files += answer.files
    return TypedAnswer(**dict(answer) | {"files": files})


def _with_own_context(message: inbox.ExternalInput) -> dict[str, Any]:
    """The overrides for a correction: the input's own, plus any context and workspace that its settings set.

    Another sender may have changed those two settings of the session since.
    """
    settings = message.settings or {}
    return {name: settings[name] for name in ("context", "workspace") if name in settings} | (message.overrides or {})
