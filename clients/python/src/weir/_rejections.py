"""How an exception becomes the reason for a dead letter."""

MAX_REASON_BYTES = 1000


class Reject(Exception):
    """Raise it to make the record a dead letter, with the message as the reason."""


def reason_for(error: Exception) -> str:
    """Short, valid UTF-8, and never empty, since an empty reason means success."""
    try:
        message = str(error)
    except Exception:  # A broken `__str__` must not fail the whole batch.
        message = ""
    if isinstance(error, Reject):
        reason = message or "rejected"
    else:
        reason = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return reason.encode(errors="backslashreplace")[:MAX_REASON_BYTES].decode(errors="ignore")
