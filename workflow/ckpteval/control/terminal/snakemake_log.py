"""Snakemake's own messages, which quote run names, errors and jobs' logs."""

import logging

from ckpteval.core.errors import printable


class _Printable(logging.Formatter):
    def __init__(self, inner: logging.Formatter) -> None:
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        return printable(self._inner.format(record) or "")


def keep_printable() -> None:
    """Snakemake adds its colours after the formatter has run, so they stay."""
    from snakemake.logging import logger

    for handler in logger.handlers:
        if handler.formatter and not isinstance(handler.formatter, _Printable):
            handler.setFormatter(_Printable(handler.formatter))
