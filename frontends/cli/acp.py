"""`dawam acp`."""

import importlib.util
from dataclasses import replace
from functools import partial

from dawam.local.target import Choices
from dawam.session.errors import UsageError

from .starting import target_of


async def acp(chosen: Choices) -> None:
    if importlib.util.find_spec("acp") is None:
        raise UsageError("acp needs its extra. In a clone of Dawam, run: pip install '.[acp]'")
    if chosen.workspace:
        raise UsageError("--workspace cannot apply, since the editor names each session's folder")
    from dawam.frontends.acp.agent import serve

    await serve(replace(chosen, attended=True), partial(target_of, latest=False))
