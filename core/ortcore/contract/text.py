"""Text that is safe to print.

A model's names must not move a terminal's cursor or start a line of their own. Errors, warnings,
logs, reports and commands all pass their text through `printable`, so a message that is meant to
have several lines is made with `multiline`.
"""

import logging


class _Multiline(str):
    """Printable lines. Any text that is built from this one is a plain string again."""

    __slots__ = ()

    def __str__(self) -> str:
        return self


def printable(text: object) -> str:
    """The text with control characters and line breaks spelled as Python's escapes."""
    text = str(text)
    if isinstance(text, _Multiline) or text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def multiline(*lines: object) -> str:
    """The lines, each made printable, with line breaks between them that `printable` keeps."""
    return _Multiline("\n".join(map(printable, lines)))


def escape_causes(error: BaseException | None) -> None:
    """Make a library's exception and its causes printable: a traceback shows them before ours."""
    while error is not None:
        if (text := printable(error)) != str(error):
            error.args = (text,)
        error = error.__cause__


def printable_record(record: logging.LogRecord) -> bool:
    """A filter for each of ortcore's loggers."""
    if not isinstance(record.msg, _Multiline):
        record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("ortcore").addFilter(printable_record)
