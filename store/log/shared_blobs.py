"""Which of a session's blobs other sessions need. The cost does not grow with the number of other sessions.

A fork shares blobs with its parent. A session writes blobs only to its own folder. A fork or an import that needs blobs
in another folder registers as a user of that folder, with a key under `users/`. So only a folder's owner and its users
have to be checked. The first release kept all blobs in one folder and registered no users, so for those blobs every
session is checked.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable

from dawam.store.blobs.base import owner_of, session_key

from .reader import Logs
from .segments import Head, blobs_in


async def register_user(logs: Logs, session: str, segment: str | None) -> None:
    """Register the session as a user of the folders that this chain has blobs in, so that removals keep those blobs."""
    for key in user_keys(session, await logs.segments.blobs(segment)):
        await logs.segments.store.put(key, b"")


def user_keys(session: str, blobs: Iterable[str]) -> list[str]:
    user = session_key(session)
    return [f"users/{owner}/{user}" for owner in set(map(owner_of, blobs)) - {None, user}]


async def needed(logs: Logs, blobs: Iterable[str], *, apart_from: str | None = None) -> set[str]:
    """Those of the blobs that any session needs, apart from the one that is named."""
    blobs, ignored = set(blobs), apart_from and session_key(apart_from)
    by_owner: dict[str | None, set[str]] = defaultdict(set)
    for key in blobs:
        by_owner[owner_of(key)].add(key)
    for owner, unneeded in by_owner.items():
        async for other in _possible_users(logs, owner):
            if other != ignored and (head := await logs.segments.head_at(other)) and not head.is_empty:
                unneeded -= await _blobs_of(logs, head)
            if not unneeded:
                break
    return blobs.difference(*by_owner.values())


async def _possible_users(logs: Logs, owner: str | None) -> AsyncIterator[str]:
    """Yield the key of each session that may need blobs in the owner's folder.

    The owner comes first, since it usually needs every blob that its forks do, which ends the search.
    """
    if owner:
        yield owner
    for key in await logs.segments.store.keys(f"users/{owner}" if owner else "heads"):
        yield key.rpartition("/")[2]


async def _blobs_of(logs: Logs, head: Head) -> set[str]:
    if head.sealed:
        return await logs.segments.blobs(head.run_start.segment)
    view = await logs.view(head.session)
    return await logs.segments.blobs(view.segment) | set(blobs_in(view.items))
