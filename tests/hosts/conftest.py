"""These tests need an environment of their own, which `make test-hosts` makes. They are offline."""

import os

# TRL and diffusers would report their use. The libraries read these when they are imported.
os.environ |= dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1")
