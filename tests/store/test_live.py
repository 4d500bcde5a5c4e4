"""The live channel by itself, over both backends."""

import os
import time

import pytest

from dawam.activities.credentials import Credentials
from dawam.session.errors import UsageError
from dawam.store.blobs.encryption import Keyring
from dawam.store.live import keys
from dawam.store.live.channel import Channel, ChannelError, Read, Write
from dawam.store.live.folder import FolderBackend
from dawam.store.live.keys import Frame
from dawam.store.live.text import TurnText
from dawam.store.live.valkey import ValkeyBackend
from support.rig import until
from support.valkey import Valkey

KEYS = Keyring({"k1": bytes(32)})


@pytest.fixture(params=["folder", "valkey"])
def backend(request, tmp_path):
    if request.param == "folder":
        yield FolderBackend(tmp_path / "live")
    else:
        with Valkey(tmp_path) as valkey:
            yield ValkeyBackend(valkey.url)


def put(backend, key, data, offset=0, life=60):
    (size,), _ = backend.exchange([Write(key, offset, data, life)], [])
    return size


def test_write_never_leaves_a_hole_or_shortens_a_key(backend):
    sizes = [put(backend, "k", data, offset) for offset, data in [(0, b"abc"), (5, b"x"), (3, b"de"), (0, b"A")]]
    assert sizes == [3, 3, 5, 5]
    assert backend.exchange([], [Read("k", 0), Read("absent", 0), Read("k", 3), Read("k", 5)])[1] == [
        *(b"Abcde", b"", b"de", b"")
    ]
    assert backend.exchange([Write("k", 0, b"", 0)], [Read("k", 0)])[1] == [b""]


async def test_reader_takes_the_latest_attempt_and_skips_what_it_cannot_read(backend):
    put(backend, keys.text("run", 1, 1), Frame(offset=0, text="stale").to_line(KEYS))
    put(backend, keys.attempts("run", 1), b"...")
    put(backend, keys.attempts("run", 1), b"..")
    lines = [
        Frame(offset=0, text="one ").to_line(KEYS),
        b"\xff damaged\n",
        Frame(offset=4, text="in the clear").to_line(None),
        Frame(offset=4, text="another key").to_line(Keyring({"k2": bytes(16)})),
        Frame(offset=10**12, text="far").to_line(KEYS),
        Frame(offset=4, text="two ").to_line(KEYS),
    ]
    last = Frame(offset=10, text="end").to_line(KEYS)
    size = put(backend, keys.text("run", 1, 3), b"".join(lines) + last[:9])
    seen = []
    text = TurnText(Channel(backend, KEYS, 0.06), "run", 1, lambda: seen.append(text.live))
    await until(lambda: seen)
    put(backend, keys.text("run", 1, 3), last[9:], size)
    await until(lambda: seen[1:])
    text.close()
    assert [(one.attempt, one.text, one.has_gap) for one in seen] == [(3, "one two ", None), (3, "one two ··end", True)]


def test_files_that_a_dead_process_left_are_not_read_and_are_deleted(tmp_path):
    backend = FolderBackend(tmp_path / "live")
    for key in ("old", "new"):
        put(backend, key, b"text")
    os.utime(tmp_path / "live/old", (time.time() - 6,) * 2)
    assert backend.exchange([], [Read("old", 0), Read("new", 0)])[1] == [b"", b"text"]
    FolderBackend(tmp_path / "live").exchange([], [])
    assert [path.name for path in (tmp_path / "live").iterdir()] == ["new"]


@pytest.mark.parametrize(
    "url", ["hunter22", "http://:hunter22@h", "redis://u:hunter22/x@h", "redis://u:12#hunter22@h", "redis://h:hunter22"]
)
def test_wrong_address_is_refused_and_not_quoted(url):
    with pytest.raises(UsageError, match="DAWAM_LIVE is not an address") as error:
        ValkeyBackend(url)
    assert "hunter22" not in str(error.value)


def test_password_is_in_no_error_and_no_commands_environment(tmp_path, monkeypatch):
    with Valkey(tmp_path) as valkey, pytest.raises(ChannelError, match=r"redis://127\.0\.0\.1.* invalid") as error:
        ValkeyBackend(valkey.url.replace("made-up", "mistaken")).exchange([], [])
    assert "mistaken" not in str(error.value)
    monkeypatch.setenv("DAWAM_LIVE", valkey.url)
    assert "DAWAM_LIVE" not in Credentials().command_environment()
    assert "made-up" not in Credentials().redact(f"{valkey.url} made-up/password")
