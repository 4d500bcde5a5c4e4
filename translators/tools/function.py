"""The translator of a tool that is a typed Python function."""

import json
from typing import Any

from pydantic import BaseModel

from dawam.session.calls.operations import FUNCTION, Work
from dawam.session.text import digest
from dawam.translators.base import ModelTranslator, extra_of


class FunctionTranslator(ModelTranslator[BaseModel]):
    def __init__(
        self,
        name: str,
        description: str,
        arguments: type[BaseModel],
        *,
        retry_safe: bool,
        version: int,
        read_only: bool = False,
    ) -> None:
        self.name = name
        self.arguments = arguments
        described = {"description": description or self.definition.description, "read_only": read_only or None}
        self.definition = self.definition.model_copy(update=described | {"version": None if version == 1 else version})
        is_strict = extra_of(arguments) == "forbid"
        self.work = Work(
            type=FUNCTION + name,
            version=version,
            retry_safe=retry_safe,
            schema_digest=None if is_strict else digest(json.dumps(self.definition.parameters, sort_keys=True)),
        )

    def translate(self, arguments: dict[str, Any]) -> list[Work]:
        # Pass the arguments on as they were written, since not every pydantic model can read back what it dumps.
        return [work.model_copy(update={"input": arguments}) for work in super().translate(arguments)]

    def plan(self, call: BaseModel) -> list[Work]:
        return [self.work]
