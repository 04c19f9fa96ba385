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
    """Refuses an older version of a package that has been imported."""
    found, least = str(sys.modules[package].__version__), LEAST[package]
    if _release(found) < _release(least):
        raise OptgraphError(
            f"optgraph needs {package} {least} or newer, and this is {found}; "
            f"run: pip install --upgrade '{package}>={least}'"
        )


def _release(version: str) -> list[int]:
    """A build such as 2.6.0a0+git1234 counts as its release."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
