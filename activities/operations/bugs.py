"""Logging an exception of an application's code. Its message may hold a secret, so it goes nowhere else."""

import logging
import traceback

from dawam.activities.credentials import Credentials, mask_passwords
from dawam.session.text import clean_json

logger = logging.getLogger(__name__)


def log_bug(credentials: Credentials, place: str, error: BaseException, session: str | None = None) -> None:
    # As text and not as `exc_info`, since an application's own log handlers hide no password.
    trace = mask_passwords(credentials.redact(clean_json("".join(traceback.format_exception(error)).rstrip())))
    logger.error(
        "%s raised %s%s\n%s", place, type(error).__name__, f" in session {session!r}" if session else "", trace
    )
