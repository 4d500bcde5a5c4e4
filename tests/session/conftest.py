import pytest

pytest.register_assert_rewrite("support.simulation", "support.simulation_rules")


@pytest.fixture
def session():
    """Its first request, for the input `task`, is in flight."""
    from support.simulation import working

    return working()
