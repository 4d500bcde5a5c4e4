"""Sets up logging, metrics and tracing for a command that runs a worker."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import structlog
from temporalio.client import Interceptor
from temporalio.exceptions import ApplicationError
from temporalio.runtime import LogForwardingConfig, LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from dawam.activities.credentials import Credentials, mask_passwords
from dawam.config import Config
from dawam.frontends.cli.text import safe
from dawam.session.errors import DawamError, UsageError
from dawam.store.blobs.room import is_full, is_waiting


@contextmanager
def telemetry(config: Config, *, metrics: bool) -> Iterator[list[Interceptor]]:
    """Set up this process's telemetry, and yield the interceptors that its connection needs."""
    _configure_logs(Credentials(config.pass_env, config.encryption_keys))
    address = config.metrics_address if metrics else None
    forwarding = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio.core")))
    try:
        prometheus = PrometheusConfig(bind_address=address) if address else None
        Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=forwarding, metrics=prometheus)))
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"cannot serve metrics on {address}, as DAWAM_METRICS_ADDRESS asks: {error}") from None
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        with _tracing() as interceptor:
            yield [interceptor]
    else:
        yield []


def _tracing() -> AbstractContextManager[Interceptor]:
    try:
        from .tracing import tracing
    except ImportError:
        raise UsageError(
            "an OTLP endpoint is set, and traces need the otel extra. In a clone of Dawam, run: pip install '.[otel]'"
        ) from None
    return tracing()


def _shorten_expected(_: Any, __: str, record: Any) -> Any:
    """An error raised on purpose, such as a provider's 503, needs no traceback."""
    match record.get("exc_info"):
        case (_, error, _) if isinstance(error, ApplicationError | DawamError | RPCError) or is_full(error):
            del record["exc_info"]
            record["error"] = str(error)
    return record


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """While Dawam waits for disk space, drop the SDK's many errors about the server, which would bury that warning."""
    return not (is_waiting() and record.name.startswith("temporalio"))


def _configure_logs(credentials: Credentials) -> None:
    """Log readable lines to a terminal, and JSON Lines otherwise. The SDK's records are treated like ours."""

    def mask(_: Any, __: str, record: Any) -> Any:
        """Mask before rendering, since JSON's escapes and quotes would hide where a password ends."""
        return {key: mask_passwords(value) if isinstance(value, str) else value for key, value in record.items()}

    def scrub(_: Any, __: str, line: Any) -> str:
        return safe(credentials.redact(line))

    common: list[Any] = [
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper("iso"),
    ]
    renderer = (
        structlog.dev.ConsoleRenderer(colors=False) if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler()
    handler.addFilter(_is_worth_logging)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                *common,
                structlog.stdlib.ExtraAdder(["error", "temporal_activity", "temporal_workflow"]),
            ],
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                _shorten_expected,
                structlog.processors.format_exc_info,
                mask,
                renderer,
                scrub,
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("dawam").setLevel(logging.INFO)
    structlog.configure(
        processors=[*common, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
