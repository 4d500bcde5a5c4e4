import base64
import subprocess
import sys

import pytest

from dawam.session.errors import BlobError, UsageError, VersionError
from dawam.store.blobs.base import FolderStore, get_blob, put_blob
from dawam.store.blobs.encryption import EncryptedStore, Keyring, is_encrypted

OLD = base64.b64encode(bytes(range(32))).decode()
NEW = base64.b64encode(bytes(range(224, 256))).decode()


@pytest.mark.parametrize("data", [b"", b'{"text": "confidential"}'])
def test_round_trip_hides_the_data_and_never_repeats_itself(data):
    keyring = Keyring.parse(f"k1:{OLD}")
    one, other = keyring.encrypt(data), keyring.encrypt(data)
    assert one != other
    assert b"confidential" not in one
    assert is_encrypted(one)
    assert not is_encrypted(data)
    assert keyring.decrypt(one) == keyring.decrypt(other) == data


def test_first_key_encrypts_and_all_decrypt():
    before, during = Keyring.parse(f"old:{OLD}"), Keyring.parse(f"new:{NEW},old:{OLD}")
    assert during.decrypt(before.encrypt(b"past")) == b"past"
    with pytest.raises(BlobError, match="key 'new', which DAWAM_ENCRYPTION_KEYS lacks"):
        before.decrypt(during.encrypt(b"future"))


def test_keys_may_be_spaced_unpadded_or_url_safe():
    loose = NEW.replace("+", "-").replace("/", "_").rstrip("=")
    assert Keyring.parse(f" k1 : {loose} ,\n").decrypt(Keyring.parse(f"k1:{NEW}").encrypt(b"x")) == b"x"


@pytest.mark.parametrize(
    "text", ["", OLD, f"{OLD[:-1]}:k1", f":{OLD}", f"k1:{OLD[:20]}", f"k1:{OLD}é", f"k1:{OLD},k1:{NEW}", f"k 1:{OLD}"]
)
def test_wrong_keys_are_refused_without_being_shown(text):
    with pytest.raises(UsageError, match=r"DAWAM_ENCRYPTION_KEYS: entry .*openssl rand") as error:
        Keyring.parse(text)
    assert OLD[:8] not in str(error.value)


def test_any_changed_byte_or_cut_is_noticed():
    keyring = Keyring.parse(f"k0:{OLD},k1:{OLD}")
    sealed = keyring.encrypt(b"some data")
    for place, byte in enumerate(sealed):
        for damaged in (sealed[:place], sealed[:place] + bytes([byte ^ 1]) + sealed[place + 1 :]):
            with pytest.raises((BlobError, VersionError)):
                keyring.decrypt(damaged)


def test_another_key_under_the_same_id_is_named_as_a_cause():
    with pytest.raises(BlobError, match=r"key 'k1' .* is not the one that encrypted it"):
        Keyring.parse(f"k1:{NEW}").decrypt(Keyring.parse(f"k1:{OLD}").encrypt(b"x"))


async def test_store_encrypts_new_blobs_and_still_reads_plain_ones(tmp_path):
    plain = EncryptedStore(FolderStore(tmp_path), None)
    keyed = EncryptedStore(FolderStore(tmp_path), Keyring.parse(f"k1:{OLD}"))
    earlier, later = await put_blob(plain, b"earlier"), await put_blob(keyed, b"confidential")

    assert b"confidential" not in (tmp_path / later).read_bytes()
    assert [await get_blob(keyed, key) for key in (earlier, later)] == [b"earlier", b"confidential"]
    with pytest.raises(BlobError, match=f"blob {later} is encrypted with key 'k1', which DAWAM_ENCRYPTION_KEYS"):
        await plain.get(later)
    await keyed.delete(earlier)
    assert await keyed.get(earlier) is None
    assert await keyed.keys("blobs") == [later]


def test_cryptography_is_not_imported_without_keys():
    code = "import sys, dawam.store.blobs.encryption as e; e.is_encrypted(b'{}'); print('cryptography' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
