"""Encryption at rest, with AES-GCM and key ids for rotation.

An encrypted value is: magic, version (1 byte), length of the key id (1), key id, nonce (12), ciphertext and tag.
All that precedes the nonce is authenticated too.
"""

import base64
import os
import re
from collections.abc import Mapping

from dawam.session.errors import BlobError, UsageError, VersionError

from .base import BlobStore, Change, delete_half_written, put_if_absent, update_blob

_VARIABLE = "DAWAM_ENCRYPTION_KEYS"
_MAGIC = b"\xc1dawam"
"""No UTF-8 text and no image format starts with C1."""
_VERSION = 1
_NONCE_BYTES = 12
_KEY_BYTES = (16, 24, 32)
_KEY_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_DAMAGED = "it is damaged. Restore it from a backup"


def is_encrypted(data: bytes) -> bool:
    return data.startswith(_MAGIC)


class Keyring:
    """The first key encrypts, and all of them decrypt."""

    def __init__(self, keys: Mapping[str, bytes]) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._ciphers = {key_id: AESGCM(key) for key_id, key in keys.items()}

    @classmethod
    def parse(cls, text: str) -> "Keyring":
        """Read `id:base64key[,id:base64key...]`."""
        keys: dict[str, bytes] = {}
        for number, entry in enumerate(text.strip().rstrip(",").split(","), 1):
            key_id, colon, encoded = (part.strip() for part in entry.partition(":"))
            if not colon or not _KEY_ID.fullmatch(key_id):
                raise _wrong_entry(number, "does not start with an id of letters, digits, '.', '_' or '-', and a colon")
            if key_id in keys:
                raise _wrong_entry(number, "repeats an earlier id")
            try:
                keys[key_id] = base64.b64decode(encoded + "=" * (-len(encoded) % 4), altchars="-_", validate=True)
            except ValueError:
                raise _wrong_entry(number, "has a key that is not base64") from None
            if len(keys[key_id]) not in _KEY_BYTES:
                raise _wrong_entry(number, f"has a key of {len(keys[key_id])} bytes, not 16, 24 or 32")
        return cls(keys)

    def encrypt(self, data: bytes) -> bytes:
        key_id, cipher = next(iter(self._ciphers.items()))
        header = _MAGIC + bytes([_VERSION, len(key_id)]) + key_id.encode()
        nonce = os.urandom(_NONCE_BYTES)
        return header + nonce + cipher.encrypt(nonce, data, header)

    def decrypt(self, data: bytes, what: str = "a stored value") -> bytes:
        """`what` names the value in an error."""
        from cryptography.exceptions import InvalidTag

        key_id, start = _read_header(data, what)
        if key_id not in self._ciphers:
            raise BlobError(f"{what} is encrypted with key {key_id!r}, which {_VARIABLE} lacks. Add that key to it")
        end = start + _NONCE_BYTES
        try:
            return self._ciphers[key_id].decrypt(data[start:end], data[end:], data[:start])
        except InvalidTag:
            raise BlobError(
                f"cannot decrypt {what}: key {key_id!r} in {_VARIABLE} is not the one that encrypted it, or {_DAMAGED}"
            ) from None


def encrypted(data: bytes, keyring: Keyring | None) -> bytes:
    return keyring.encrypt(data) if keyring else data


def decrypted(data: bytes | None, keyring: Keyring | None, what: str) -> bytes | None:
    return (keyring or Keyring({})).decrypt(data, what) if data and is_encrypted(data) else data


class EncryptedStore:
    """Wraps a store, and encrypts new blobs if there are keys. Blobs that were stored unencrypted stay readable."""

    def __init__(self, inner: BlobStore, keyring: Keyring | None) -> None:
        self._inner = inner
        self._keyring = keyring

    async def get(self, key: str) -> bytes | None:
        return decrypted(await self._inner.get(key), self._keyring, f"blob {key}")

    async def put(self, key: str, data: bytes) -> None:
        await self._inner.put(key, encrypted(data, self._keyring))

    async def put_conditionally(self, key: str, change: Change) -> None:
        async def change_encrypted(old: bytes | None) -> bytes:
            return encrypted(await change(decrypted(old, self._keyring, f"blob {key}")), self._keyring)

        await update_blob(self._inner, key, change_encrypted)

    async def put_if_absent(self, key: str, data: bytes) -> bool:
        return await put_if_absent(self._inner, key, encrypted(data, self._keyring))

    async def delete(self, key: str) -> None:
        await self._inner.delete(key)

    async def keys(self, folder: str) -> list[str]:
        return await self._inner.keys(folder)

    async def delete_half_written(self) -> None:
        await delete_half_written(self._inner)


def _read_header(data: bytes, what: str) -> tuple[str, int]:
    """The key id, and where the nonce starts."""
    start = len(_MAGIC) + 2
    if is_encrypted(data) and len(data) >= start:
        version, length = data[len(_MAGIC) : start]
        if version != _VERSION:
            raise VersionError(f"the encryption of {what}", version, [_VERSION])
        key_id = data[start : start + length].decode(errors="replace")
        if _KEY_ID.fullmatch(key_id) and len(data) > start + length + _NONCE_BYTES:
            return key_id, start + length
    raise BlobError(f"cannot decrypt {what}: {_DAMAGED}")


def _wrong_entry(number: int, problem: str) -> UsageError:
    # The error gives only the entry's position, since even the part that looks like an id may be a key.
    return UsageError(
        f"{_VARIABLE}: entry {number} {problem}. The form is id:base64key[,id:base64key...]. "
        'Make one with: echo "k1:$(openssl rand -base64 32)"'
    )
