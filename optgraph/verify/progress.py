"""What a long check is doing. The command line shows this logger's records."""

import logging

LOGGER = logging.getLogger("optgraph.verify")
# From here on a check takes long enough to say so, and works once for each kind of tensor.
MANY_TENSORS = 500


def tell(tensors: int, message: str) -> None:
    if tensors >= MANY_TENSORS:
        LOGGER.info(message)
