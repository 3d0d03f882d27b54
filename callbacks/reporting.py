"""Warnings that never raise, so that a recorder cannot stop the loop in which it runs."""

import logging
import warnings

from sb3_ope.common.errors import EvaluationWarning

_logger = logging.getLogger("sb3_ope")


def emit_warning(text: str) -> None:
    try:
        warnings.warn(text, EvaluationWarning, stacklevel=2)
    except EvaluationWarning:  # a filter turns warnings into errors
        _logger.warning(text)


def report_failure(text: str, error: BaseException) -> None:
    """Warn and log, because many training scripts ignore all warnings."""
    emit_warning(text)
    _logger.error(text, exc_info=None if isinstance(error, OSError) else error)
