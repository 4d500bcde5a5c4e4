"""Keys stay on the worker, and encryption keeps a session's content from the server and the store."""

import base64
import os
import signal

import pytest
from PIL import Image

from dawam import Config, DawamError, Settings
from dawam.activities.credentials import Credentials, mask_passwords
from support.hosts import bytes_under, history_bytes, run_calls, start_worker
from support.provider import Call, Fail, Say, bash

LEAKY = """
import logging, os
from dawam import tool

@tool
def leak():
    logging.getLogger("leaky").warning("using %s", os.environ["OPENAI_API_KEY"])
    raise PermissionError(os.environ["OPENAI_API_KEY"])
"""


@pytest.mark.slow
async def test_made_up_key_is_in_no_history_blob_log_or_command(rig):
    key = rig.provider.key
    (rig.workspace / "leaky.py").write_text(LEAKY)
    (rig.workspace / "AGENTS.md").write_text(f"The key is {key}")
    worker = await start_worker(rig, "--tools=leaky:leak", "--expose=*")
    listed, read, raised = await run_calls(rig, bash("env | tee env"), bash("cat AGENTS.md"), Call("leak"))
    rig.provider.script = [Fail(500, f"{key} at {rig.provider.url}"), Fail(401, f"Incorrect API key: {key}")]
    answer = await rig.client.ask(rig.session, "Again")
    await rig.client.stop(rig.session)
    worker.signal(signal.SIGTERM)
    await worker.ended()
    assert "RIG=" in listed.text
    assert all("[redacted]" in text for text in (read.text, answer.text, worker.err))
    assert raised.text == "PermissionError"
    places = {
        "history": await history_bytes(rig),
        "store": bytes_under(rig.home / "store"),
        "log": worker.err.encode(),
        "environment": (rig.workspace / "env").read_bytes(),
    }
    for secret in key, rig.provider.url.removeprefix("http://"):
        assert [name for name, content in places.items() if not content or secret.encode() in content] == []


async def test_encryption_key_of_the_settings_file_is_redacted(rig):
    key = base64.b64encode(os.urandom(32)).decode()
    (rig.home / "config.toml").write_text(f'encryption_keys = "one:{key}"')
    rig.client = await rig.connect()
    async with await rig.worker(sandbox=False):
        (result,) = await run_calls(rig, bash(f"cat {rig.home}/config.toml"))
    assert '"one:[redacted]"' in result.text


async def test_weak_password_that_is_part_of_the_workspaces_path_does_not_break_it(rig):
    rig.setenv(POSTGRES_PASSWORD=rig.workspace.name)
    async with await rig.worker():
        (result,) = await run_calls(rig, bash("touch ran"))
    assert not result.is_error and (rig.workspace / "ran").exists()


async def test_value_that_its_name_gives_away_is_spared_and_a_variable_withheld_for_its_value_is_reported(rig):
    rig.setenv(POSTGRES_PASSWORD="postgres", POSTGRES_USER="postgres", DB_PASSWORD="warehouse", DB_NAME="warehouse")
    async with await rig.worker():
        (result,) = await run_calls(
            rig, bash('echo postgres:16 warehouse "$POSTGRES_USER,$POSTGRES_PASSWORD,$DB_NAME"')
        )
    assert result.text == "postgres:16 [redacted] postgres,,\n[exit code 0]"
    (warning,) = (await rig.items("settings"))[0].warnings
    assert "DAWAM_PASS_ENV=DB_NAME" in warning


@pytest.mark.parametrize(
    ("text", "password"),
    [
        ("'redis://:{}@cache:6379/0'", "1"),
        ("mysql+pymysql://desk:{}@db/shop is down", "p@ss/w:0#rd"),
        ('{{"url":"amqp://me:{}@queue","to":"a@example.com"}}', '12#a"b'),
        ("smtp://me@example.com:{}@mail", "p%40ss"),
        ("https://{}@example.com/a.git", "made_up_0123456789abcdef"),
        ("403 for url 'https://example.com/?q=1&api_key={}&page=2'", "made-up"),
        ("jdbc:sqlserver://db;user=sa;Password={};", "made-up"),
        ("host=db password={} dbname=shop", "'two words'"),
    ],
)
def test_password_in_an_error_is_masked(text, password):
    assert mask_passwords(text.format(password)) == text.format("[redacted]")


def test_address_without_a_password_is_left_as_it_is():
    text = "http://host:8080/users/a@example.com ssh://git@host:22/a@v1 http://[::1]/@a https://x/?sort_key=a a:b@c"
    assert mask_passwords(text) == text


def test_credentials_are_known_as_people_really_set_them(monkeypatch, tmp_path):
    secrets = {"AWS_SECRET_ACCESS_KEY": "/made+up/base64", "PGPASSWORD": "made-up-password"}
    kept = {"GIT_CONFIG_KEY_0": "safe.directory", "KEYBOARD_LAYOUT": "us-dvorak"}
    others = {"DAWAM_ENCRYPTION_KEYS": "new:made-up-one, old:made-up-two", "SSH_KEY": str(tmp_path)}
    monkeypatch.setenv("DAWAM_HOME", str(tmp_path))
    for name, value in (secrets | kept | others).items():
        monkeypatch.setenv(name, value)
    credentials = Credentials(encryption_keys=Config.load().encryption_keys)
    assert credentials.command_environment().keys() & (secrets | kept | others).keys() == kept.keys()
    for secret in *secrets.values(), "made-up-two":
        assert credentials.redact({secret: [secret]}) == {"[redacted]": ["[redacted]"]}
    for text in *kept.values(), str(tmp_path):
        assert credentials.redact(text) == text


@pytest.mark.slow
async def test_encrypted_session_is_unreadable_outside_and_survives_key_rotation(rig):
    old, new = (f"{name}:{base64.b64encode(os.urandom(32)).decode()}" for name in ("old", "new"))
    Image.new("RGB", (9, 9)).save(rig.workspace / "a.png")

    async def use(keys):
        rig.setenv(DAWAM_ENCRYPTION_KEYS=keys)
        rig.client = await rig.connect()

    await use(old)
    async with await rig.worker():
        settings = Settings(context="private words", system_prompt="private words " * 6000)
        await run_calls(rig, bash("echo private words"), Call("ViewImage", {"path": "a.png"}), settings=settings)
        await run_calls(rig, bash("sleep 600", background=True))
        records = bytes_under(rig.home / "running")
        assert b"\x03old" in records and b"private words" not in records
        await rig.client.stop(rig.session)
    await use(f"{new},{old}")
    rig.provider.script = [Fail(500, "private words", headers={"retry-after-ms": "1"}), Say("private words")]
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "private words")).text == "private words"
    seen = rig.provider.requests[-1]
    assert "private words\n[exit code 0]" in seen.text and sum(message.images for message in seen.messages) == 1
    for content in await history_bytes(rig), bytes_under(rig.home / "store"):
        assert b"\x03old" in content and b"\x03new" in content
        assert b"private words" not in content and b"PNG\r\n" not in content
    for keys, cause in (new, "key 'old', which DAWAM_ENCRYPTION_KEYS lacks"), (None, "DAWAM_ENCRYPTION_KEYS"):
        await use(keys)
        with pytest.raises(DawamError, match=cause):
            await rig.client.log(rig.session)
