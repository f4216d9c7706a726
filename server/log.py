"""The server's log: a line for each record, whatever a client may have got into it."""

import logging
import textwrap


class LineFormatter(logging.Formatter):
    """Escapes what a terminal or a reader of lines would act on, and indents the tracebacks that follow."""

    def format(self, record: logging.LogRecord) -> str:
        trace = self.formatException(record.exc_info) if record.exc_info else getattr(record, "frames", "")
        return "\n".join(map(_printable, [record.getMessage(), *textwrap.indent(trace, "  ").splitlines()]))


def log_to_stderr() -> logging.Logger:
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter())
    logger = logging.getLogger("lanewise")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    return logger


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
