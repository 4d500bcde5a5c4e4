import pytest

from support.simulation import working


@pytest.fixture
def session():
    """Its first request, for the input `task`, is in flight."""
    return working()
