"""Dawam's data converter, which decides how values are stored in Temporal's history.

A value passes through up to three stages, and decoding reverses them:

1. It becomes plain JSON, which Temporal's CLI and UI can show.
2. If it is large, it moves to the blob store, and history holds a reference. This keeps histories small, and within
   Temporal's limit on the size of a payload. The blob goes in the session's own folder, so it can be removed with it.
3. If there are encryption keys, the JSON or the reference is encrypted.

Two kinds of record are read by programs that may not have this codec. A `public` record, such as an answer, stays in
history up to a much larger size. A `foreign` record goes to another application's workflow, so it is never moved or
encrypted. If there are keys, it is sent without its content instead. The payload converter sees the record's class, but
only the codec may do I/O. So the converter marks these two kinds in the payload's metadata, and the codec removes the
marks.
"""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import pydantic_core
from cachetools import LRUCache
from google.protobuf.message import DecodeError
from pydantic import TypeAdapter
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client
from temporalio.converter import (
    BinaryNullPayloadConverter,
    BinaryPlainPayloadConverter,
    BinaryProtoPayloadConverter,
    CompositePayloadConverter,
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    EncodingPayloadConverter,
    FailureConverter,
    JSONProtoPayloadConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
)
from temporalio.exceptions import ApplicationError

from dawam.session.errors import BlobError, StoreUnavailableError
from dawam.session.record import Record
from dawam.store.cache import weighted_cache
from dawam.workflows.payloads import INLINE_BYTES

from .base import BlobReader, BlobStore, get_blob, put_blob, session_key
from .encryption import Keyring

PUBLIC_INLINE_BYTES = 1_500_000
_JSON, _STORED, _ENCRYPTED = b"json/plain", b"json/dawam-stored", b"binary/dawam-encrypted"
_PAYLOAD_KEY = re.compile(r"payloads/[0-9a-f]{32}/[0-9a-f]{64}")


def data_converter(store: BlobStore, keyring: Keyring | None) -> DataConverter:
    failures = _EncryptingFailures if keyring else DefaultFailureConverter
    return _DataConverter(_PayloadConverter, _Codec(keyring, LargePayloads(store)), failures)


def payload_folder(session: str) -> str:
    """The folder of a session's large payloads. Only that session's histories refer to them."""
    return f"payloads/{session_key(session)}"


class MissingPayloadError(BlobError):
    """A history refers to a large payload that the store does not have."""


async def get_if_present(store: BlobReader, key: str) -> bytes | None:
    """Like `get_blob`, but return None for a missing blob, which a restore can cause. A damaged blob still raises."""
    try:
        return await get_blob(store, key)
    except StoreUnavailableError:
        raise
    except BlobError:
        if await store.get(key) is not None:
            raise
        return None


class LargePayloads:
    """Stores large payloads, and remembers their keys so that a worker can notice when the store has lost one."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._keys: LRUCache[str, set[str]] = weighted_cache(10_000, len)
        self.listeners: list[Callable[[str], Awaitable[None]]] = []
        """Each worker adds one. When a payload is missing, the first listener is called with the session's id."""

    async def put(self, session: str, data: bytes) -> str:
        return self._remember(session, await put_blob(self._store, data, payload_folder(session)))

    async def get(self, session: str, key: str) -> bytes:
        if (data := await get_if_present(self._store, self._remember(session, key))) is not None:
            return data
        if session and self.listeners:
            await self.listeners[0](session)
        raise MissingPayloadError(
            f"blob {key} is missing from the store. Check DAWAM_HOME or DAWAM_STORE, or restore it"
        )

    async def has_lost_any(self, session: str) -> bool:
        keys = set(self._keys.get(session) or ())
        return bool(keys and keys.difference(await self._store.keys(payload_folder(session))))

    def forget(self, session: str) -> None:
        self._keys.pop(session, None)

    def _remember(self, session: str, key: str) -> str:
        if key.startswith(payload_folder(session)):
            keys = self._keys.get(session) or set()
            keys.add(key)
            self._keys[session] = keys
        return key


def large_payloads(temporal: Client) -> LargePayloads:
    codec = temporal.data_converter.payload_codec
    assert isinstance(codec, _Codec)
    return codec.large


class ForeignError(ApplicationError):
    """An error for a workflow that may lack our codec. Its message is never encrypted, so it must hold no secret."""


class _EncryptingFailures(DefaultFailureConverterWithEncodedAttributes):
    def to_failure(self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure) -> None:
        if isinstance(exception, ForeignError):
            DefaultFailureConverter().to_failure(exception, payload_converter, failure)
        else:
            super().to_failure(exception, payload_converter, failure)


class _JsonConverter(EncodingPayloadConverter):
    @property
    def encoding(self) -> str:
        return _JSON.decode()

    def to_payload(self, value: Any) -> Payload:
        if not isinstance(value, Record):
            return Payload(metadata={"encoding": _JSON}, data=pydantic_core.to_json(value))
        if value.foreign:
            # Only the codec knows whether there are keys, so it is given both forms.
            clear = value.without_content().to_json()
            return Payload(metadata={"encoding": _JSON, "foreign": clear}, data=value.to_json())
        metadata = {"encoding": _JSON, "public": b"true"} if value.public else {"encoding": _JSON}
        return Payload(metadata=metadata, data=value.to_json())

    def from_payload(self, payload: Payload, type_hint: Any = None) -> Any:
        if type_hint is None or type_hint is Any:
            return json.loads(payload.data)
        return _adapter(type_hint).validate_json(payload.data)


@cache
def _adapter(type_hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(type_hint)


class _PayloadConverter(CompositePayloadConverter):
    def __init__(self) -> None:
        super().__init__(
            BinaryNullPayloadConverter(),
            BinaryPlainPayloadConverter(),
            JSONProtoPayloadConverter(),
            BinaryProtoPayloadConverter(),
            _JsonConverter(),
        )


class _DataConverter(DataConverter):
    """Keeps one converter for each session.

    The SDK asks for a converter about 40 times a turn, and would build each anew. That adds a fifth to the Python calls
    of a turn with an instant model.
    """

    def with_context(self, context: SerializationContext) -> Any:
        return _for_session(self.payload_codec, self.failure_converter_class, getattr(context, "workflow_id", None))


@lru_cache(maxsize=1000)
def _for_session(codec: "_Codec", failures: type[FailureConverter], session: str | None) -> _DataConverter:
    return _DataConverter(_PayloadConverter, replace(codec, session=session or ""), failures)


@dataclass(frozen=True)
class _Codec(PayloadCodec):
    keyring: Keyring | None
    large: LargePayloads
    session: str = ""

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [await self._encode(payload) for payload in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        fetch = partial(self.large.get, self.session)
        return [await decode_payload(payload, self.keyring, fetch) for payload in payloads]

    async def _encode(self, payload: Payload) -> Payload:
        if "foreign" in payload.metadata:
            data = payload.metadata["foreign"] if self.keyring else payload.data
            return Payload(metadata={"encoding": _JSON}, data=data)
        # Temporal's CLI and UI show a payload as JSON only if it has no metadata but its encoding.
        if public := "public" in payload.metadata:
            payload = Payload(metadata={"encoding": _JSON}, data=payload.data)
        if len(payload.data) > (PUBLIC_INLINE_BYTES if public else INLINE_BYTES):
            key = await self.large.put(self.session, payload.SerializeToString(deterministic=True))
            reference = {"blob": key, "bytes": len(payload.data)}
            payload = Payload(metadata={"encoding": _STORED}, data=json.dumps(reference).encode())
        return encrypt_payload(payload, self.keyring)


def is_encoded(payload: Payload) -> bool:
    return payload.metadata.get("encoding") in (_STORED, _ENCRYPTED)


def encrypt_payload(payload: Payload, keyring: Keyring | None) -> Payload:
    if not keyring:
        return payload
    return Payload(metadata={"encoding": _ENCRYPTED}, data=keyring.encrypt(payload.SerializeToString()))


async def decode_payload(
    payload: Payload, keyring: Keyring | None, fetch: Callable[[str], Awaitable[bytes]]
) -> Payload:
    """Decrypt a payload, and `fetch` the blob that it refers to, if any."""
    if payload.metadata.get("encoding") == _ENCRYPTED:
        if not keyring:
            raise BlobError("this session's history is encrypted. Set DAWAM_ENCRYPTION_KEYS")
        payload = _parse(keyring.decrypt(payload.data))
    if payload.metadata.get("encoding") == _STORED:
        payload = _parse(await fetch(_blob_key(payload)))
    return payload


def _blob_key(reference: Payload) -> str:
    """Anyone who can signal a session or call the codec server can make a reference up, so its key is checked."""
    with suppress(ValueError, TypeError, KeyError):
        key: str = pydantic_core.from_json(reference.data)["blob"]
        if _PAYLOAD_KEY.fullmatch(key):
            return key
    raise BlobError("this payload is marked as a reference to the store, but names no stored payload")


def _parse(data: bytes) -> Payload:
    try:
        return Payload.FromString(data)
    except DecodeError:
        raise BlobError("this payload's content is not a Temporal payload, so Dawam did not encode it") from None
