"""The translator of a tool that is a typed Python function."""

from typing import Any

from pydantic import BaseModel

from ..session.operations import Work
from .base import ModelTranslator


class FunctionTranslator(ModelTranslator[BaseModel]):
    def __init__(self, name: str, description: str, arguments: type[BaseModel], *, retry_safe: bool) -> None:
        self.name = name
        self.arguments = arguments
        self.definition = self.definition.model_copy(update={"description": description or self.definition.description})
        self._retry_safe = retry_safe

    def translate(self, arguments: dict[str, Any]) -> list[Work]:
        # The arguments go on as they were written: not every model reads back what it dumps.
        return [work.model_copy(update={"input": arguments}) for work in super().translate(arguments)]

    def plan(self, call: BaseModel) -> list[Work]:
        return [Work(type=f"function/{self.name}", retry_safe=self._retry_safe)]
