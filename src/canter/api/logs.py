"""Keeping the text of clients and files from acting on a terminal, or passing for a record of the log."""

import logging


def plain_text(record: logging.LogRecord) -> bool:
    """A filter for a logger or a handler. A message becomes one line, and a traceback's lines are indented."""
    record.msg, record.args = _escaped(record.getMessage()), ()
    if record.exc_info and not record.exc_text:
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = "\n".join(f"  | {_escaped(line)}" for line in lines)
    return True


def _escaped(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
