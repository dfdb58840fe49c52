"""Keeps the content of samples out of verdicts, which are published. The full text of an error goes to the log."""

import logging
import re

from workflow.trial.child import STDERR_PREFIX, ChildError

LOG = logging.getLogger(__name__)
VALUE_DETAILS = re.compile(rf"\s*(Status Message:|{STDERR_PREFIX}|, and returned ).*", re.DOTALL)
"""The end of a message in which a kernel, a crashed process or a user's function may quote values."""


def redact_runtime_error(error: Exception, sample_name: str) -> str:
    """Return the message of an error on a sample: the failing node, without the values that it quotes."""
    LOG.warning("on %s: %s", sample_name, error)
    return VALUE_DETAILS.sub(" (details are in the log)", str(error))


def redact_callback_error(error: ChildError) -> str:
    """Return the message of an error in the `accept` or `measure` function, which has read the samples."""
    message = redact_runtime_error(error, "the samples")
    is_own_message = error.kind in ("crash", "hang") or message.startswith("it must return")
    return message if is_own_message else "its message is in the log"
