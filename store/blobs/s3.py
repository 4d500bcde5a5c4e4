"""A blob store in an S3 bucket, configured in the same way as AWS's own tools."""

import asyncio
import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from dawam.session.errors import BlobError, StoreUnavailableError, UsageError

from .aws import Aws
from .base import Change

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import S3Store as Bucket

T = TypeVar("T")

_CONFLICTS = 10
_RETRIES = 5
_SILENCE = timedelta(seconds=20)
_RETRY_FOR = timedelta(seconds=10)
# obstore has one exception class for an outage and for a bad request, so only its message distinguishes them.
_STATUS_OR_NETWORK = re.compile(r"status code: (\d{3})|HTTP error: ")
_NO_CONDITIONS = "<Code>NotImplemented</Code>"
"""Some servers that are otherwise like S3 have no conditional put."""
_CODE = re.compile(r"<Code>(\w+)</Code>|\(code: (\w+)\)")


class S3Store:
    def __init__(self, url: str) -> None:
        try:
            import obstore.exceptions
            import obstore.store

            self._aws = Aws()
        except ImportError:
            raise UsageError(
                "an s3:// store needs the s3 extra. In a clone of Dawam, run: pip install '.[s3]'"
            ) from None

        if not (match := re.fullmatch(r"s3://([\w.-]+)(/[^?#]*)?", url)):
            raise UsageError("DAWAM_STORE must look like s3://bucket/prefix. Credentials go in AWS_ variables")
        self._url = url
        self._errors = (obstore.exceptions.BaseError, OSError, ValueError)
        self._conflicts = (obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError)
        self._has_conditions = True
        self._open = partial(
            obstore.store.S3Store,
            match[1],
            prefix=(match[2] or "").strip("/") or None,
            client_options={"allow_http": self._aws.endpoint.startswith("http://"), "read_timeout": _SILENCE},
            retry_config={"max_retries": _RETRIES, "retry_timeout": _RETRY_FOR},
        )
        try:
            self._opened: tuple[object, Bucket] = None, self._open(skip_signature=True)
        except self._errors as error:
            raise UsageError(f"cannot use {url}: {_cause(error)}. Check DAWAM_STORE and the AWS_ variables") from None

    async def get(self, key: str) -> bytes | None:
        return (await self._read(key))[0]

    async def put(self, key: str, data: bytes) -> None:
        await self._request(f"write {key} to", lambda bucket: bucket.put(key, data))

    async def put_conditionally(self, key: str, change: Change) -> None:
        for _ in range(_CONFLICTS):
            old, tag = await self._read(key)
            condition: PutMode = "overwrite"
            if old is None:
                condition = "create"
            elif tag:
                condition = {"e_tag": tag}
            if await self._request(f"write {key} to", partial(self._put_if, key, await change(old), condition)):
                return
        raise StoreUnavailableError(f"cannot write {key} to {self._url}: other writers keep changing it")

    async def put_if_absent(self, key: str, data: bytes) -> bool:
        """Of several writers with different data, at most one gets True.

        AWS checks the condition and writes in one step. Some other servers, such as SeaweedFS 4.09, do not, so writers
        that overlap all succeed. There each writer first overwrites a second key, and wins only if that still has its
        data afterwards. This is Lamport's fast mutual exclusion: a race may have no winner, but never two.
        """

        def create(bucket: "Bucket") -> bool:
            try:
                bucket.put(key, data, mode="create")
            except self._conflicts:
                return False
            except self._errors as error:
                if _NO_CONDITIONS in str(error):
                    raise BlobError(f"{self._url} has no conditional put") from None
                raise
            return True

        latest_writer = f"{key}last" if self._aws.endpoint else None
        if latest_writer:
            await self.put(latest_writer, data)
        # A put whose reply was lost is tried again, and then conflicts with itself.
        is_created = await self._request(f"write {key} to", create) or await self.get(key) == data
        return is_created and (latest_writer is None or await self.get(latest_writer) == data)

    async def delete(self, key: str) -> None:
        await self._request(f"delete {key} from", lambda bucket: bucket.delete(key))

    async def keys(self, folder: str) -> list[str]:
        found = await self._request(f"list {folder} in", lambda bucket: bucket.list(folder).collect())
        return [entry["path"] for entry in found]

    async def _read(self, key: str) -> tuple[bytes | None, str | None]:
        """Return the bytes and their ETag, or two Nones if the key does not exist."""

        def read(bucket: "Bucket") -> tuple[bytes | None, str | None]:
            try:
                found = bucket.get(key)
            except FileNotFoundError as error:
                # A missing bucket is a 404 too, and so is an endpoint that is not S3.
                if "<Code>NoSuchKey</Code>" not in str(error):
                    raise
                return None, None
            tag = found.meta["e_tag"]
            return bytes(found.bytes()), tag

        return await self._request(f"read {key} from", read)

    def _put_if(self, key: str, data: bytes, condition: "PutMode", bucket: "Bucket") -> bool:
        if self._has_conditions:
            try:
                bucket.put(key, data, mode=condition)
                return True
            except self._conflicts:
                return False
            except self._errors as error:
                if _NO_CONDITIONS not in str(error):
                    raise
                self._has_conditions = False
        bucket.put(key, data)
        return True

    def _bucket(self) -> "Bucket":
        """The bucket's client, which is created again whenever the credentials have been renewed."""
        if (config := self._aws.config()) != self._opened[0]:
            self._opened = config, self._open(**config)
        return self._opened[1]

    async def _request(self, what: str, request: Callable[["Bucket"], T]) -> T:
        """Make a request in a thread, with retries.

        obstore's async methods are not used: they call back from native threads, which can abort Python at exit.
        """
        deadline, retries = time.monotonic() + _RETRY_FOR.total_seconds(), 0
        while True:
            try:
                return await asyncio.to_thread(lambda: request(self._bucket()))
            except self._errors as error:
                is_transient = await asyncio.to_thread(self._is_transient, error)
                # obstore retries by the status alone, but S3 also asks for a retry with codes such as RequestTimeout.
                has_tried_enough = retries == _RETRIES or time.monotonic() > deadline or _was_retried(error)
                if not is_transient or has_tried_enough:
                    failure = StoreUnavailableError if is_transient else BlobError
                    raise failure(
                        f"cannot {what} {self._url}: {_cause(error)}. {_advice(error, is_transient)}"
                    ) from None
                if _code(error).startswith("ExpiredToken"):
                    self._aws.forget_credentials()
            await asyncio.sleep(random.uniform(0, 0.1 * 2**retries))
            retries += 1

    def _is_transient(self, error: Exception) -> bool:
        """Whether the response was missing or incomplete, or asks for a retry."""
        match, code = _STATUS_OR_NETWORK.search(str(error)), _code(error)
        if match:
            return match[1] is None or self._aws.would_retry(int(match[1]), code)
        # A delete or the end of a large write may fail in the body of a response whose status is 200.
        return code in ("InternalError", "ServiceUnavailable") or self._aws.would_retry(200, code)


def _was_retried(error: Exception) -> bool:
    return re.search(r"after \d+ retries", str(error)) is not None


def _code(error: Exception) -> str:
    match = _CODE.search(str(error))
    return (match[1] or match[2]) if match else ""


def _advice(error: Exception, is_transient: bool) -> str:
    if "<Code>AccessDenied</Code>" in str(error):
        return (
            "Grant s3:GetObject, s3:PutObject, s3:DeleteObject and s3:ListBucket. "
            "Without the last, S3 denies even the read of a key that does not exist yet"
        )
    check = "store is up" if is_transient else "bucket exists"
    return f"Check that the {check}, and AWS_ENDPOINT_URL, AWS_REGION and the AWS_ credentials"


def _cause(error: Exception) -> str:
    """S3's error code and message, if it responded. The rest of its response is left out: it may quote credentials."""
    text = str(error)
    if match := re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)</Message>", text):
        return f"{match[1]}: {match[2].rstrip('.')}"
    return text.partition("\n")[0][:500]
