"""The replies that an unfinished backtest has paid for, so that it can go on after it is killed.

They may quote a customer, so they are in no Temporal history. They are in a folder of their session's, which every
removal deletes. A session that was read from an export may not be in the store, so each reply also has its session's
labels, by which an erasure finds it.

A key is `backtests/SESSION/` and then two digests: one of what the backtest changes, and one of the request.
"""

import time
from collections.abc import Callable

from pydantic import ValidationError

from dawam.session.context.messages import Reply
from dawam.session.errors import DawamError, StoreUnavailableError
from dawam.session.record import Versioned
from dawam.store.blobs.base import BACKTESTS, BlobStore, backtest_folder

KEPT_SECONDS = 7 * 86400
_DIGEST_CHARACTERS = 16


class SavedReply(Versioned):
    labels: dict[str, str]
    at: float
    digest: str
    """Of the request, in case the code that builds it has changed since."""
    reply: Reply | None = None
    """None if the request is in flight, or has failed."""
    spent: float = 0
    """In US dollars, over all attempts. One that is in flight counts with its estimate."""


def key_of(session: str, backtest: str, request: str) -> str:
    return f"{backtest_folder(session)}/{backtest}{request}"


async def keys(store: BlobStore, session: str, backtest: str) -> list[str]:
    return [key for key in await store.keys(backtest_folder(session)) if key.startswith(key_of(session, backtest, ""))]


async def read(store: BlobStore, key: str) -> SavedReply | None:
    """One that is damaged counts as missing. It is then asked again, or deleted."""
    try:
        return SavedReply.model_validate_json(await store.get(key) or b"")
    except StoreUnavailableError:
        raise
    except (DawamError, ValidationError):
        return None


async def delete_old(store: BlobStore) -> None:
    await delete_if(store, lambda saved: saved.at < time.time() - KEPT_SECONDS)


async def delete_if(store: BlobStore, is_unwanted: Callable[[SavedReply], bool]) -> None:
    """One reply decides for all that the same backtest has of its session."""
    groups: dict[str, list[str]] = {}
    for key in await store.keys(BACKTESTS):
        groups.setdefault(key[:-_DIGEST_CHARACTERS], []).append(key)
    for group in groups.values():
        first = await read(store, group[0])
        for key in group if first is None or is_unwanted(first) else ():
            await store.delete(key)
