import json

import pytest

from dawam.activities.credentials import Credentials
from dawam.activities.mcp.config import read_config
from dawam.session.errors import UsageError

CLEAN = '{\n"mcpServers": {\n"é": {"command": "run", "args": ["http://a/*b*/,]", "8"]}\n}\n}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, credentials=None):
        data = content if isinstance(content, bytes) else json.dumps({"mcpServers": content}).encode()
        (tmp_path / "mcp.json").write_bytes(data)
        return read_config(tmp_path / "mcp.json", credentials or Credentials())

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("]}\n", '],}, // "old": {\n/* a\nnote */').encode(),
        CLEAN.replace("mcpServers", "servers").replace('"command"', '"type": "stdio", "command"').encode(),
        CLEAN.replace('"8"]', '8], "env": null, "autoApprove": []').encode(),
    ],
)
def test_file_reads_the_same_however_it_was_saved(read, data):
    servers, warnings = read(data)
    assert warnings == []
    assert [(name, server.command, server.args) for name, server in servers.items()] == [
        ("é", "run", ["http://a/*b*/,]", "8"])
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'/* a\nb */ {"mcpServers":\n  oops}', "line 3 column 3"),
        (b"", "it is empty"),
        (f"```json\n{CLEAN}```".encode(), "line 1 column 1, where it has '`'"),
        (CLEAN.replace(' "run"', '\xa0"run"').encode(), r"line 3 column 17, where it has '\\xa0'"),
        (CLEAN[:-3].encode(), "the end of the file"),
        (b"[]", "no object `mcpServers`"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        (b'{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' appears twice"),
    ],
)
def test_unreadable_file_is_refused_with_the_place(read, data, cause):
    with pytest.raises(UsageError, match=rf"mcp\.json.*{cause}"):
        read(data)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.json: No such file"):
        read_config(tmp_path / "absent.json", Credentials())


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("run", "not an object"),
        ({}, "either `command` or `url`"),
        ({"command": "run", "args": "a b"}, "args: Input should be a valid list"),
        ({"command": "${DAWAM_TEST_UNSET}"}, "DAWAM_TEST_UNSET is not set"),
        ({"command": "${input:made-up}"}, "Set DAWAM_INPUT_MADE_UP on the worker"),
        ({"command": "${command:python.interpreterPath}"}, "only an editor knows ${command:python.interpreterPath}"),
        ({"command": "${fileDirname}/run"}, "only an editor knows ${fileDirname}"),
        ({"type": "sse", "url": "http://127.0.0.1/sse"}, "its type is 'sse'"),
        ({"url": "127.0.0.1/mcp"}, "does not start with http"),
        ({"url": "http://127.0.0.1/", "headers": {"X-Key": "a\r\nb: c"}}, "header 'X-Key'"),
    ],
)
def test_bad_entry_is_a_warning_and_the_rest_load(read, entry, cause):
    servers, (warning,) = read({"bad": entry, "good": {"command": "run"}, "off": {"url": "${NO}", "disabled": True}})
    assert list(servers) == ["good"]
    assert "'bad' is left out" in warning
    assert cause in warning


def test_misspelt_key_is_not_ignored_in_silence(read):
    servers, (warning,) = read({"a": {"command": "run", "arg": ["x"]}})
    assert list(servers) == ["a"]
    assert "ignoring 'arg'" in warning


def test_variables_are_expanded_once_and_cwd_is_relative_to_the_file(read, monkeypatch, tmp_path):
    monkeypatch.setenv("SET", "${EMPTY}")
    monkeypatch.setenv("EMPTY", "")
    arguments = ["${SET}", "${env:SET}", "${SET:-no}", "${EMPTY:-yes}", "${DAWAM_TEST_UNSET:-}", "${EMPTY}", "$SET"]
    servers, _ = read({"a": {"command": "run", "args": arguments, "env": {"DEBUG": True}, "cwd": "tools"}})

    assert servers["a"].args == ["${EMPTY}", "${EMPTY}", "${EMPTY}", "yes", "", "", "$SET"]
    assert servers["a"].env == {"DEBUG": "true"}
    assert servers["a"].cwd == str(tmp_path / "tools")


def test_secrets_of_the_file_are_redacted_and_ordinary_values_are_not(read, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_PAT", "canary-0")
    credentials = Credentials()
    headers = {"Authorization": "Bearer canary-1", "X-Tenant": "canary-2", "Accept": "application/json"}
    env = {"apiKey": "canary-5", "DB": "postgres://me:canary-6@db/x", "AUTHOR": "ordinary", "KEY_DIR": str(tmp_path)}
    arguments = ["--token", "canary-7", "--api-key=canary-8", "--no-auth", "--read-only", "X: Bearer canary-9"]
    entries = {
        "web": {"url": "https://me:canary-3@127.0.0.1/${MY_PAT}?api_key=canary-4", "headers": headers},
        "local": {"command": "run", "env": env, "args": arguments},
    }
    read(entries, credentials)

    assert credentials.redact([f"canary-{number}" for number in range(10)]) == ["[redacted]"] * 10
    ordinary = ["application/json", "ordinary", str(tmp_path), "--read-only"]
    assert credentials.redact(ordinary) == ordinary


@pytest.mark.parametrize(
    ("file", "project"),
    [("app/.vscode/mcp.json", "app"), ("app/mcp.json", "workspace"), ("home/.cursor/mcp.json", "workspace")],
)
def test_workspace_folder_is_the_project_of_an_editors_file_or_else_the_workers(tmp_path, monkeypatch, file, project):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    entry = {"command": "${workspaceFolder}${/}run", "args": ["${workspaceFolderBasename}", "${userHome}"]}
    (path := tmp_path / file).parent.mkdir(parents=True)
    path.write_text(json.dumps({"servers": {"a": entry | {"cwd": "${workspaceFolder}"}}}))

    servers, warnings = read_config(path, Credentials(), tmp_path / "workspace")

    assert (servers["a"].command, servers["a"].cwd) == (f"{tmp_path}/{project}/run", f"{tmp_path}/{project}")
    assert (servers["a"].args, warnings) == ([project, f"{tmp_path}/home"], [])


def test_input_comes_from_a_variable_or_its_default_and_a_password_stays_secret(read, monkeypatch):
    monkeypatch.setenv("DAWAM_INPUT_DB_LOGIN", "canary-10")
    inputs = [{"id": "db-login", "password": True}, {"id": "region", "default": "eu-central"}]
    entry = {"command": "run", "args": ["${input:db-login}", "${input:region}"]}
    credentials = Credentials()

    servers, _ = read(json.dumps({"inputs": inputs, "servers": {"a": entry}}).encode(), credentials)

    assert servers["a"].args == ["canary-10", "eu-central"]
    assert credentials.redact(servers["a"].args) == ["[redacted]", "eu-central"]
    assert "DAWAM_INPUT_DB_LOGIN" not in credentials.command_environment()
