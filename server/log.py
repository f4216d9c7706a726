"""The server's log: a line for each record, whatever a client may have got into it."""

import logging
import textwrap

from lanewise.core.errors import printable


class LineFormatter(logging.Formatter):
    """Escapes what a terminal or a reader of lines would act on, and indents the tracebacks that follow."""

    def format(self, record: logging.LogRecord) -> str:
        trace = self.formatException(record.exc_info) if record.exc_info else getattr(record, "frames", "")
        return "\n".join(map(printable, [record.getMessage(), *textwrap.indent(trace, "  ").splitlines()]))


def log_to_stderr() -> logging.Logger:
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter())
    logger = logging.getLogger("lanewise")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    return logger
