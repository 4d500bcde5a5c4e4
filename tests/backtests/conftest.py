import json
from pathlib import Path

import pytest

from support import shop


@pytest.fixture
async def rig(rig):
    rig.provider.script = shop.clerk
    rig.setenv(DAWAM_PRICES=json.dumps(shop.PRICES), PYTHONPATH=Path(__file__).parents[1])
    rig.client = await rig.connect()
    shop.PAID.clear()
    return rig
