from datetime import UTC, datetime, timedelta

import pytest

from dawam.activities.operations.start_time import StartTime

MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize("server_is_ahead_by", [-60 * MINUTE, 0 * MINUTE, 60 * MINUTE])
def test_activity_that_waited_is_distinguished_from_its_replacement_whatever_the_servers_clock_says(server_is_ahead_by):
    start = StartTime()
    now = datetime.now(UTC) + server_is_ahead_by
    assert start.found_waiting(scheduled=now - MINUTE, started=now)
    assert not start.found_waiting(scheduled=now, started=now)
