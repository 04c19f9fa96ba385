"""Progress messages of a long check, which the command line shows."""

import logging

LOGGER = logging.getLogger("optgraph.verify")
# With this many tensors a check takes long enough to report its progress, and works only once for
# each kind of tensor.
MANY_TENSORS = 500


def log_progress(tensor_count: int, message: str) -> None:
    """Log a message, if the step has enough tensors that the user will be waiting."""
    if tensor_count >= MANY_TENSORS:
        LOGGER.info(message)
