"""The standard tool, the same for every contender."""

import random

RECORD_BYTES = 4096
_TEXT = "".join(random.Random(0).choices("etaoinshrdlucmfwyp    ", k=2**18))


async def lookup(key: str) -> str:
    """Look up one record."""
    start = int(key.partition("-")[2]) * 4099 % (len(_TEXT) - RECORD_BYTES)
    return _TEXT[start : start + RECORD_BYTES]
