"""Reading the `mcpServers` file that MCP clients have in common."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dawam.activities.credentials import Credentials
from dawam.activities.workspace.file_formats import plain_json
from dawam.session.errors import UsageError
from dawam.session.record import explain

from .variables import Variables

_SHAPE = '{"mcpServers": {"NAME": {"command": ...}}}'
_SECRET_NAME = re.compile(r"key|token|secret|passw|credential|auth(?!or(?!iz))|cookie|(^|_)(pat|pwd|pass)$", re.I)
_SECRET_PART = re.compile(r"\b(?:bearer|basic|token) +([^\s\"']+)|://[^/\s:@]*:([^/\s]+)@", re.I)
_PUBLIC_HEADERS = {"accept", "content-type", "user-agent", "mcp-protocol-version"}
_HARMLESS_KEYS = {"description", "name", "comment", "$comment", "_comment", "autoApprove", "alwaysAllow", "timeout"}
_HTTP_TYPES = {"http", "streamablehttp"}


def _number_as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, int | float) else value


_Text = Annotated[str, BeforeValidator(_number_as_text)]


class ServerConfig(BaseModel):
    """Has a `command`, for stdio, or a `url`, for streamable HTTP."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    type: str = Field("", validation_alias=AliasChoices("type", "transport", "transportType"))
    command: str = ""
    args: list[_Text] = []
    env: dict[str, _Text] = {}
    cwd: str | None = None
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, _Text] = {}
    disabled: bool = False
    enabled: bool = True


def read_config(
    path: Path, credentials: Credentials, workspace: Path = Path()
) -> tuple[dict[str, ServerConfig], list[str]]:
    """The usable servers by name, and warnings about the rest. Adds the file's secrets to `credentials`."""

    def on_use(name: str, value: str, is_password: bool) -> None:
        if is_password:
            credentials.add(value)
        _add_named({name: value}, credentials)

    entries, inputs = _read(path)
    variables = Variables(Path(os.path.abspath(path)), workspace.absolute(), inputs, on_use)  # noqa: PTH100
    return _usable(
        entries, str(path), lambda one: _expanded(one, path.absolute().parent, variables.expand), credentials
    )


def read_given(entries: Mapping[str, Any], credentials: Credentials) -> tuple[dict[str, ServerConfig], list[str]]:
    """As `read_config`, for entries that an editor sends. The editor has already expanded their variables."""
    return _usable(entries, "the editor", lambda server: server, credentials)


def _usable(
    entries: Mapping[str, Any], source: str, expand: Callable[[ServerConfig], ServerConfig], credentials: Credentials
) -> tuple[dict[str, ServerConfig], list[str]]:
    servers, warnings = {}, []
    for name, entry in entries.items():
        try:
            if not isinstance(entry, dict):
                raise ValueError("it is not an object")
            written = ServerConfig.model_validate({key: value for key, value in entry.items() if value is not None})
            if written.disabled or not written.enabled:
                continue
            server = expand(written)
            _add_secrets(server, credentials)
            _check(server)
        except ValueError as error:
            problem = explain(error) if isinstance(error, ValidationError) else error
            warnings.append(f"{source}: MCP server {name!r} is left out: {problem}")
            continue
        servers[name] = server
        if unknown := sorted((written.model_extra or {}).keys() - _HARMLESS_KEYS):
            warnings.append(f"{source}: MCP server {name!r}: ignoring {', '.join(map(repr, unknown))}")
    return servers, warnings


def _read(path: Path) -> tuple[dict[str, Any], Any]:
    """The servers' entries by name, and the `inputs` of an editor's file."""
    try:
        document = json.loads(plain_json(path.read_bytes()), object_pairs_hook=_unique)
    except OSError as error:
        raise UsageError(f"cannot read the MCP file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"the MCP file {path} is not UTF-8 at byte {error.start}. Save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"the MCP file {path} is not valid JSON: {_syntax_error(error)}. Its shape is {_SHAPE}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the MCP file {path} is not valid JSON: {error}") from None
    entries = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(entries, dict):
        raise UsageError(f"the MCP file {path} has no object `mcpServers`. Its shape is {_SHAPE}")
    return entries, document.get("inputs")


def _syntax_error(error: json.JSONDecodeError) -> str:
    """Quotes only one character. That reveals a code fence, a curly quote or a no-break space, but no secret."""
    if not error.doc.strip():
        return "it is empty"
    found = repr(error.doc[error.pos]) if error.pos < len(error.doc) else "the end of the file"
    return f"{error.msg}: line {error.lineno} column {error.colno}, where it has {found}"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice. Rename or remove one")
    return members


def _expanded(server: ServerConfig, folder: Path, expand: Callable[[str], str]) -> ServerConfig:
    return server.model_copy(
        update={
            "command": os.path.expanduser(expand(server.command).strip()),  # noqa: PTH111
            "args": [expand(argument) for argument in server.args],
            "env": {name: expand(value) for name, value in server.env.items()},
            "cwd": str(folder / os.path.expanduser(expand(server.cwd))) if server.cwd else None,  # noqa: PTH111
            "url": expand(server.url).strip(),
            "headers": {name: expand(value).strip() for name, value in server.headers.items()},
        }
    )


def _add_secrets(server: ServerConfig, credentials: Credentials) -> None:
    """Register whatever looks like a secret in a server's entry, so that it is redacted."""
    for name, value in server.headers.items():
        if name.lower() not in _PUBLIC_HEADERS:
            credentials.add(value)
    _add_named(server.env, credentials)
    _add_named(dict(parse_qsl(server.url.partition("?")[2])), credentials)
    for argument, following in zip(server.args, [*server.args[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if equals:
            _add_named({name: value}, credentials)
        elif name.startswith("-") and not following.startswith("-"):
            _add_named({name: following}, credentials)
    for text in (server.url, *server.args, *server.env.values(), *server.headers.values()):
        for token, password in _SECRET_PART.findall(text):
            credentials.add(token or password)
            credentials.add(unquote(password))


def _add_named(values: Mapping[str, str], credentials: Credentials) -> None:
    for name, value in values.items():
        if _SECRET_NAME.search(name) and not os.path.exists(value):  # noqa: PTH110
            credentials.add(value, name)


def _check(server: ServerConfig) -> None:
    if bool(server.command) == bool(server.url):
        raise ValueError("it needs either `command` or `url`")
    kind = re.sub("[-_]", "", server.type.lower())
    if kind and kind not in ({"stdio"} if server.command else _HTTP_TYPES):
        raise ValueError(f"its type is {server.type!r}. Use `stdio` with a command, or `http` (streamable) with a url")
    if server.url and not (re.match("(?i)https?://", server.url) and urlsplit(server.url).hostname):
        raise ValueError("its url does not start with http:// or https:// and a host")
    for name, value in server.headers.items():
        if not is_valid_header(name, value):
            raise ValueError(f"its header {name!r} has a character that HTTP does not allow")


def is_valid_header(name: str, value: str) -> bool:
    return bool(re.fullmatch(r"[!-9;-~]+", name) and re.fullmatch(r"[ -~]*", value))
