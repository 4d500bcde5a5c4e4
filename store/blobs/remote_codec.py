"""The codec as Temporal's UI and CLI use it, through `dawam serve --codec`: payloads as JSON, in and out.

It differs from a worker's codec, because its caller makes the payloads up and names no session:

- Encoding never moves a payload to the store. The blob would lie in no session's folder, so `dawam rm` would leave it.
- Encoding refuses a payload that is encoded already. A worker would trust a reference in it, and look for its blob.
- Decoding reads the store directly. A worker takes a missing blob as the sign of a restore, and acts on the session.
- A payload that cannot be decoded is replaced by the reason. The UI would hide an HTTP error's text, and the CLI would
  print none of the history.
"""

import json
from typing import Any

from google.protobuf import json_format
from temporalio.api.common.v1 import Payload, Payloads

from dawam.session.errors import BlobError, DawamError, StoreUnavailableError, UsageError

from .base import BlobStore, get_blob
from .codec import decode_payload, encrypt_payload, is_encoded
from .encryption import Keyring

MAX_PAYLOADS = 1000
MAX_FETCHED_BYTES = 64 * 2**20
"""One request reads no further blobs once it has this much, since a short body can name a large blob many times."""
_UNREADABLE = "dawam_cannot_decode"


class RemoteCodec:
    def __init__(self, store: BlobStore, keyring: Keyring | None) -> None:
        self._store = store
        self._keyring = keyring

    async def encode(self, body: Any) -> dict[str, Any]:
        payloads = _from_json(body)
        if any(map(is_encoded, payloads)):
            raise UsageError("a payload is encoded already. Send its content instead")
        # A command such as `temporal schedule update` writes back what it has read.
        if any(payload.data.startswith(f'{{"{_UNREADABLE}"'.encode()) for payload in payloads):
            raise UsageError("a payload could not be decoded earlier, so writing it back would lose its content")
        return _to_json([encrypt_payload(payload, self._keyring) for payload in payloads])

    async def decode(self, body: Any) -> dict[str, Any]:
        fetched = 0

        async def fetch(key: str) -> bytes:
            nonlocal fetched
            if fetched >= MAX_FETCHED_BYTES:
                raise BlobError("this request has read too much from the store. Send fewer payloads at once")
            try:
                data = await get_blob(self._store, key)
            except OSError as error:
                raise BlobError(f"cannot read blob {key}: {error.strerror}. Check DAWAM_STORE") from None
            fetched += len(data)
            return data

        decoded = []
        for payload in _from_json(body):
            try:
                decoded.append(await decode_payload(payload, self._keyring, fetch))
            except StoreUnavailableError:
                raise
            except DawamError as error:
                reason = json.dumps({_UNREADABLE: str(error)}).encode()
                decoded.append(Payload(metadata={"encoding": b"json/plain"}, data=reason))
        return _to_json(decoded)


def _from_json(body: Any) -> list[Payload]:
    listed = (body.get("payloads") or []) if isinstance(body, dict) else None
    if not isinstance(listed, list) or not all(isinstance(one, dict) for one in listed):
        raise UsageError('the body must be {"payloads": [...]}, with an object for each payload')
    if len(listed) > MAX_PAYLOADS:
        raise UsageError(f"a request may have {MAX_PAYLOADS} payloads at most")
    try:
        return [json_format.ParseDict(one, Payload(), ignore_unknown_fields=True) for one in listed]
    except json_format.ParseError:
        raise UsageError("a payload's `data`, and each value of its `metadata`, must be base64 text") from None


def _to_json(payloads: list[Payload]) -> dict[str, Any]:
    return {"payloads": [], **json_format.MessageToDict(Payloads(payloads=payloads))}
