"""A blob store in an S3 bucket, set up by the usual AWS_ variables."""

import asyncio
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from ..session.errors import BlobError, StoreUnavailableError, UsageError

T = TypeVar("T")

_SILENCE = timedelta(seconds=20)
_RETRY_FOR = timedelta(seconds=10)
# obstore has one exception class for an outage and for a bad request, so only its message tells them apart.
_STATUS_OR_NETWORK = re.compile(r"status code: (\d{3})|HTTP error: ")


class S3Store:
    def __init__(self, url: str) -> None:
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError:
            raise UsageError("an s3:// store needs the s3 extra: pip install 'dawam[s3]'") from None

        if not (match := re.fullmatch(r"s3://([\w.-]+)(/[^?#]*)?", url)):
            raise UsageError("DAWAM_STORE must look like s3://bucket/prefix. Credentials go in AWS_ variables")
        self._url = url
        self._errors = (obstore.exceptions.BaseError, OSError, ValueError)
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        if endpoint and not re.fullmatch(r"https?://[\w.:\[\]-]+(/\S*)?", endpoint):
            raise UsageError("AWS_ENDPOINT_URL must look like https://host or http://host:port")
        try:
            self._bucket = obstore.store.S3Store(
                match[1],
                prefix=(match[2] or "").strip("/") or None,
                config={"endpoint": endpoint} if endpoint else None,
                client_options={"allow_http": endpoint.startswith("http://"), "read_timeout": _SILENCE},
                retry_config={"max_retries": 5, "retry_timeout": _RETRY_FOR},
            )
        except self._errors as error:
            raise UsageError(f"cannot use {url}: {_cause(error)}. Check DAWAM_STORE and the AWS_ variables") from None

    async def get(self, key: str) -> bytes | None:
        def read() -> bytes | None:
            try:
                return bytes(self._bucket.get(key).bytes())
            except FileNotFoundError as error:
                # A missing bucket is a 404 too, and so is an endpoint that is not S3.
                if "<Code>NoSuchKey</Code>" not in str(error):
                    raise
                return None

        return await self._do(f"read {key} from", read)

    async def put(self, key: str, data: bytes) -> None:
        await self._do(f"write {key} to", lambda: self._bucket.put(key, data))

    async def delete(self, key: str) -> None:
        await self._do(f"delete {key} from", lambda: self._bucket.delete(key))

    async def keys(self, folder: str) -> list[str]:
        found = await self._do(f"list {folder} in", lambda: self._bucket.list(folder).collect())
        return [entry["path"] for entry in found]

    async def _do(self, what: str, request: Callable[[], T]) -> T:
        # obstore's own async methods call back from native threads, which can abort an interpreter that is exiting.
        try:
            return await asyncio.to_thread(request)
        except self._errors as error:
            failure, check = (
                (StoreUnavailableError, "store is up") if _may_pass(error) else (BlobError, "bucket exists")
            )
            raise failure(
                f"cannot {what} {self._url}: {_cause(error)}. "
                f"Check that the {check}, and AWS_ENDPOINT_URL, AWS_REGION and the AWS_ credentials"
            ) from None


def _may_pass(error: Exception) -> bool:
    """Whether the store gave no whole answer, or one that asks to try again."""
    match = _STATUS_OR_NETWORK.search(str(error))
    return match is not None and (match[1] is None or match[1] in ("408", "429") or match[1].startswith("5"))


def _cause(error: Exception) -> str:
    """S3's own code and message if it answered, without the rest of its reply, which may quote credentials."""
    text = str(error)
    if match := re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)</Message>", text):
        return f"{match[1]}: {match[2].rstrip('.')}"
    return text.partition("\n")[0][:500]
