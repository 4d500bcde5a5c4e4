"""Helpers for the activities that use a session's log."""

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import activity
from temporalio.exceptions import ApplicationError

from dawam.session.errors import DawamError, StoreUnavailableError


def this_session() -> str:
    """The id of the session that scheduled the current activity."""
    session = activity.info().workflow_id
    assert session
    return session


def this_run() -> str:
    """The id of the workflow run that scheduled the current activity."""
    run = activity.info().workflow_run_id
    assert run
    return run


@contextmanager
def permanent_errors() -> Iterator[None]:
    """Make Dawam's errors non-retryable, so that a person sees them. Only an outage of the store is retried."""
    try:
        yield
    except StoreUnavailableError:
        raise
    except DawamError as error:
        raise ApplicationError(str(error), type=type(error).__name__, non_retryable=True) from None
