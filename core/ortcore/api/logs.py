"""ONNX Runtime's log severities, on Python's `logging`. The logger is named "ortcore"."""

import logging
import sys
from collections.abc import Callable

from ortcore.api.errors import Misuse
from ortcore.contract.text import printable_record

# By severity: verbose, info, warning, error, fatal.
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
DEFAULT_SEVERITY = -1

LogCallback = Callable[[int, str, str, str, str], object]

_default = logging.getLogger("ortcore")


class _Output(logging.Handler):
    """Prints records if the program has no handler: Python's default would drop INFO ones."""

    callback: LogCallback | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.callback:
            severity = sum(record.levelno >= level for level in _LEVELS[1:])
            location = f"{record.filename}:{record.lineno} {record.funcName}"
            logid = record.name.removeprefix("ortcore").removeprefix(".")
            self.callback(severity, "ortcore", logid, location, record.getMessage())
        elif _default.handlers == [self] and not logging.root.handlers:
            print(f"[{record.levelname[0]}:{record.name}] {self.format(record)}", file=sys.stderr)


_output = _Output()
_default.addHandler(_output)


def _level(severity: int) -> int:
    if severity not in range(len(_LEVELS)):
        raise Misuse(
            f"Invalid logging severity {severity}: 0 is verbose, 1 info, 2 warning, 3 error and "
            "4 fatal."
        )
    return _LEVELS[severity]


def logger_for(severity: int, logid: str, parent: logging.Logger = _default) -> logging.Logger:
    """The logger of one session or run. It is not registered, so it goes when its owner does."""
    if severity == DEFAULT_SEVERITY and not logid:
        return parent
    logger = logging.Logger(f"{parent.name}.{logid}" if logid else parent.name)
    logger.parent = parent
    logger.addFilter(printable_record)
    if severity != DEFAULT_SEVERITY:
        logger.setLevel(_level(severity))
    return logger


def set_default_logger_severity(severity: int, /) -> None:
    _default.setLevel(_level(severity))


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Accepted. ortcore has one verbose level."""


def set_default_logger_callback(callback: LogCallback | None, severity: int = 2) -> None:
    """Send messages to `callback(severity, category, logid, code_location, message)`."""
    set_default_logger_severity(severity)
    _output.callback = callback
