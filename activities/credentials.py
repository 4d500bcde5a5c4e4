"""A worker's credentials, and keeping them out of commands, history and logs."""

import os
import re
from collections.abc import Collection
from typing import Any

from pydantic import SecretStr

_SECRET_NAME = re.compile(
    # Git's numbered variables name settings, and it refuses to run when one is missing.
    r"^(?!GIT_CONFIG_KEY_).*((^|_)(KEYS?|SECRET|TOKEN|CREDENTIALS?)|APIKEY|PASSWORD|PASSWD)($|_)",
    re.IGNORECASE,
)
_WORKER_NAME = re.compile(r"TEMPORAL_(TLS|GRPC_META|CODEC)_|OTEL_.*HEADERS$|(OPENAI|ANTHROPIC|DAWAM_\w+)_BASE_URL$")
_SHORTEST = 8
"""A shorter value, such as the `none` given to a local server, would match ordinary text."""


class Credentials:
    """Knows credentials by their variables' names, or by being told."""

    def __init__(self, passed: Collection[str] = (), encryption_keys: SecretStr | None = None) -> None:
        self._passed = passed
        self._values: list[str] = []
        for name, value in os.environ.items():
            is_path = value.startswith("/") and os.path.lexists(value)
            if _SECRET_NAME.search(name) and name not in passed and not is_path:
                self.add(value)
        for entry in encryption_keys.get_secret_value().split(",") if encryption_keys else ():
            self.add(entry.partition(":")[2])

    def add(self, value: str) -> None:
        if len(value := value.strip()) >= _SHORTEST and value not in self._values:
            self._values = sorted([*self._values, value], key=len, reverse=True)

    def command_environment(self) -> dict[str, str]:
        """This process's environment, less credentials and provider addresses."""
        return {
            name: value
            for name, value in os.environ.items()
            if name in self._passed
            or not (_SECRET_NAME.search(name) or _WORKER_NAME.match(name) or value.strip() in self._values)
        }

    def redact(self, value: Any) -> Any:
        """A JSON value with each credential in its strings replaced."""
        match value:
            case str():
                for secret in self._values:
                    value = value.replace(secret, "[redacted]")
                return value
            case list():
                return [self.redact(element) for element in value]
            case dict():
                return {self.redact(key): self.redact(element) for key, element in value.items()}
            case _:
                return value
