"""Log records as one JSON object a line, on standard error."""

import logging
import sys
from typing import Any

import structlog
from structlog import processors
from structlog.stdlib import ProcessorFormatter


def configure_logging() -> None:
    stamps: list[Any] = [processors.add_log_level, processors.TimeStamper("iso")]
    render: list[Any] = [processors.format_exc_info, processors.JSONRenderer()]
    structlog.configure([*stamps, *render], logger_factory=structlog.WriteLoggerFactory(sys.stderr))
    handler = logging.StreamHandler()  # For uvicorn's records
    strip = ProcessorFormatter.remove_processors_meta
    handler.setFormatter(ProcessorFormatter(processors=[strip, *render], foreign_pre_chain=stamps))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
