"""The standard tool, the same for every contender, and what else the drivers share with the measures."""

import random

RECORD_BYTES = 4096
PAYMENT_SECONDS = 10
PAUSE = "Paused for a reading"
"""A driver prints this line, and goes on when it has read one."""
_TEXT = "".join(random.Random(0).choices("etaoinshrdlucmfwyp    ", k=2**18))


def record(number):
    start = number * 4099 % (len(_TEXT) - RECORD_BYTES)
    return _TEXT[start : start + RECORD_BYTES]


async def lookup(key: str) -> str:
    """Look up one record."""
    return record(int(key.partition("-")[2]))
