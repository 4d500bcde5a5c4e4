"""The live channel of a fleet: a string for each key, in Valkey or Redis.

An exchange is one call of a script, however many sessions it serves. The client is the blocking one, since unlike the
asyncio client it can be closed after the event loop has ended.
"""

import weakref
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from dawam.session.errors import UsageError

from .channel import ChannelError, Read, Results, Write

_PREFIX = "dawam:live:"
_TIMEOUT_SECONDS = 2
_WRONG_ADDRESS = (
    "DAWAM_LIVE is not an address such as redis://HOST:6379 or rediss://USER:PASSWORD@HOST:6380/0. "
    "In a password, write / as %2F, ? as %3F and # as %23"
)
# KEYS has those of the writes and then those of the reads. ARGV has the number of writes, then the offset, data and
# milliseconds of each write, and then the offset of each read. Most reads find nothing, so those get no reply.
_SCRIPT = """
local writes, sizes, found = tonumber(ARGV[1]), {}, {}
for i = 1, writes do
  local key, offset, data, life = KEYS[i], ARGV[3 * i - 1], ARGV[3 * i], ARGV[3 * i + 1]
  sizes[i] = redis.call('STRLEN', key)
  if life ~= '0' and sizes[i] >= tonumber(offset) then sizes[i] = redis.call('SETRANGE', key, offset, data) end
  redis.call('PEXPIRE', key, life)
end
for i = 1, #KEYS - writes do
  local data = redis.call('GETRANGE', KEYS[writes + i], ARGV[3 * writes + 1 + i], -1)
  if data ~= '' then found[#found + 1] = {i - 1, data} end
end
return {sizes, found}
"""


class ValkeyBackend:
    is_local = False

    def __init__(self, url: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise UsageError(
                "DAWAM_LIVE needs the redis extra. In a clone of Dawam, run: pip install '.[redis]'"
            ) from None
        try:
            parts = urlsplit(url)
            # An @ after the host means that a password was cut short, and that its start would be shown as the host.
            is_cut_short = "@" in parts.path + parts.query + parts.fragment
            if parts.scheme not in ("redis", "rediss") or not parts.hostname or is_cut_short:
                raise ValueError
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            client = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except (ValueError, TypeError):
            raise UsageError(_WRONG_ADDRESS) from None  # The library's error may quote the password.
        weakref.finalize(self, client.close)  # Left to the collector, the socket may be finalized first, and warn.
        self._password = unquote(parts.password or "")
        self._script = client.register_script(_SCRIPT)

    def exchange(self, writes: Sequence[Write], reads: Sequence[Read]) -> Results:
        keys = [_PREFIX + write.key for write in writes] + [_PREFIX + read.key for read in reads]
        arguments: list[int | bytes] = [len(writes)]
        for write in writes:
            arguments += write.offset, write.data, round(write.life * 1000)
        arguments += (read.offset for read in reads)
        try:
            reply: Any = self._script(keys, arguments)
            sizes, found = reply[0], dict(reply[1])
        except Exception as error:  # A wrong option in the address, or another kind of server, may raise anything.
            reason = str(error).replace(self._password, "[redacted]") if self._password else str(error)
            raise ChannelError(f"the live channel at {self.name} cannot be used: {reason.rstrip('.')}") from None
        return sizes, [found.get(index, b"") for index in range(len(reads))]
