import pytest

from dawam.client.connection import connect
from dawam.config import Config


@pytest.fixture
async def connection(rig):
    return await connect(Config.load())
