"""The oldest versions of torch and its hosts that work. `make test-oldest` tests exactly these."""

import re
import sys

from optgraph.base.errors import OptgraphError

LEAST = {
    "torch": "2.6.0",
    "transformers": "4.47.0",
    "accelerate": "1.1.0",
    "lightning": "2.4.0",
    "pytorch_lightning": "2.4.0",
    "deepspeed": "0.17.1",
}


def require(package: str) -> None:
    """Raises an error if a package, which must have been imported, is older than `LEAST` allows."""
    found, least = str(sys.modules[package].__version__), LEAST[package]
    if _release_numbers(found) < _release_numbers(least):
        raise OptgraphError(
            f"optgraph needs {package} {least} or newer, and this is {found}; "
            f"run: pip install --upgrade '{package}>={least}'"
        )


def _release_numbers(version: str) -> list[int]:
    """Returns a version's first three numbers, so that 2.6.0a0+git1234 counts as 2.6.0."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
