"""Log records as one JSON object a line, on standard error."""

import logging
from typing import Any

import structlog
from structlog import processors
from structlog.stdlib import ProcessorFormatter


def configure_logging() -> None:
    own = logging.getLogger("ctrserve")
    own.setLevel(logging.INFO)
    stamps: list[Any] = [processors.add_log_level, processors.TimeStamper("iso")]
    render: list[Any] = [processors.format_exc_info, processors.JSONRenderer()]
    # Through the logging module, which uvicorn uses too and which survives a full disk.
    structlog.configure(
        [*stamps, ProcessorFormatter.wrap_for_formatter], logger_factory=lambda *_: own
    )
    handler = logging.StreamHandler()
    strip = ProcessorFormatter.remove_processors_meta
    handler.setFormatter(ProcessorFormatter(processors=[strip, *render], foreign_pre_chain=stamps))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
