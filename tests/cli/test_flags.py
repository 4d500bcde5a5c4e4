import pytest

from support.provider import Say


@pytest.mark.slow
async def test_repeated_expose_offers_the_tools_of_each(rig):
    rig.provider.script = lambda _: Say("Hi")
    run = await rig.dawam("run", "Hello", "--expose", "Read,Edit", "--expose", "Write")
    assert run.code == 0, run.err
    assert set(rig.provider.requests[0].tools) == {"Read", "Edit", "Write"}
