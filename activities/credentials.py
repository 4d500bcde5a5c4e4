"""Recognizing a worker's credentials, and keeping them out of commands, history and logs."""

import copy
import os
import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import unquote

from pydantic import SecretStr

_SECRET_NAME = re.compile(
    # GIT_CONFIG_KEY_n holds the name of a setting, and git refuses to run if one of them is missing.
    r"^(?!GIT_CONFIG_KEY_).*((^|_)(KEYS?|SECRET|TOKEN|CREDENTIALS?)|APIKEY|PASSWORD|PASSWD)($|_)",
    re.IGNORECASE,
)
INPUT_PREFIX = "DAWAM_INPUT_"
"""The prefix of the variables that supply an MCP file's `${input:...}` values, which are usually keys."""
_WORKER_NAME = re.compile(
    rf"TEMPORAL_(TLS|GRPC_META|CODEC)_|OTEL_.*HEADERS$|(OPENAI|ANTHROPIC|DAWAM_\w+)_BASE_URL$|{INPUT_PREFIX}"
    r"|(?i:DAWAM_LIVE)$"
)
_PASSWORD = re.compile(
    # A URL's password runs to the last @, since people leave an @ in it unescaped. Digits before a slash are a port,
    # and a quote before JSON's punctuation ends the URL.
    r'(://[^\s/:\[]{0,256}:)(?!\d{2,5}[/?])(?:[^\s"]|"(?![,:}\]])){1,1024}(?=@)'
    # A token may take the place of the user name.
    r"|(://)[\w-]{20,1024}(?=@)"
    r"|([?&;][\w-]{0,32}(?:password|passwd|pwd|secret|token|api[_-]?key|signature)=|[?&](?:key|sig)=|\bpassword=)"
    r"""(?:'[^'\n]{1,1024}'|[^\s&;"']+)""",
    re.IGNORECASE,
)
_ADDRESS_WITH_PASSWORD = re.compile(r"\s*\w+://[^:]*:(.*)@")
_HEADER_PART = re.compile(r"""(?:^\w+ +|=["']?)([^\s;,"']+)""")
_SHORTEST = 8
"""A shorter value, such as the `none` given to a local server, would match ordinary text."""


class Credentials:
    """The secrets that a worker knows: environment variables with secret-looking names, and values given to `add`."""

    def __init__(self, passed: Collection[str] = (), encryption_keys: SecretStr | None = None) -> None:
        """`passed` names the variables that the user wants commands to get, even if they look secret."""
        self._passed = passed
        self._values: list[str] = []
        for name, value in os.environ.items():
            is_path = value.startswith("/") and os.path.lexists(value)
            if _SECRET_NAME.search(name) and name not in passed and not is_path:
                self.add(value, name)
        if address := _ADDRESS_WITH_PASSWORD.match(os.environ.get("DAWAM_LIVE", "")):
            self.add(address[1])
            self.add(unquote(address[1]))
        for entry in encryption_keys.get_secret_value().split(",") if encryption_keys else ():
            self.add(entry.partition(":")[2])

    def add(self, value: str, name: str = "") -> None:
        """Add a secret. A value that occurs in its own name, as in POSTGRES_PASSWORD=postgres, is an ordinary word."""
        value = value.strip()
        if len(value) >= _SHORTEST and value.lower() not in name.lower() and value not in self._values:
            self._values = sorted([*self._values, value], key=len, reverse=True)

    def including(self, headers: Mapping[str, str]) -> "Credentials":
        """A copy that also hides these headers of one user. The worker's own list must not grow with its users."""
        wider = copy.copy(self)
        for value in headers.values():
            # A server may quote just the token after `Bearer`, or the value of one cookie.
            for part in (value, *_HEADER_PART.findall(value)):
                wider.add(part)
        return wider

    def command_environment(self) -> dict[str, str]:
        """This process's environment, without credentials and provider addresses."""
        return {
            name: value
            for name, value in os.environ.items()
            if name in self._passed or not (_is_withheld_by_name(name) or value.strip() in self._values)
        }

    def withheld(self) -> list[str]:
        """The variables that commands do not get."""
        return sorted(os.environ.keys() - self.command_environment().keys())

    def warnings(self) -> list[str]:
        """A warning for each variable that is withheld only because of its value, which a user would not expect."""
        return [
            f"commands do not get the variable {name}, since its value is also that of a credential. "
            f"Change that credential, or set DAWAM_PASS_ENV={name} on the worker"
            for name in self.withheld()
            if not _is_withheld_by_name(name)
        ]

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


def mask_passwords(text: str) -> str:
    """Hide passwords in URLs and connection strings. Errors often quote them, and they may be in no variable.

    Use this only on errors and logs. A model that read a file with its URLs masked would write it back damaged.
    """
    return _PASSWORD.sub(lambda match: f"{match[1] or match[2] or match[3]}[redacted]", text)


def _is_withheld_by_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _WORKER_NAME.match(name))
