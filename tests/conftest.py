import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests import environment  # noqa: F401
from tests.cuda import mirror
from tests.needs import require
from tests.support import BACKENDS, HAS_A_CARD
from tests.warm import keep_the_compiler

_MANY_MODULES = 20
_NEED_A_CARD = """on_a_card optimizers device_memory products coalescing waiting backward_streams
    shards gpu_commands bundle"""
collect_ignore = [] if HAS_A_CARD else [f"cuda/test_{name}.py" for name in _NEED_A_CARD.split()]
collect_ignore += ["cuda/test_with_frameworks.py"] * ("EMULATED_CUDA" not in os.environ)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay. The garbage collector need never visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # Python's 700 has it run all the time while a graph is traced.
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """The same for what a test imports, since accelerate collects all garbage in each run."""
    before = len(sys.modules)
    try:
        return (yield)
    finally:
        if len(sys.modules) > before + _MANY_MODULES:
            gc.collect()
            gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_cuda") and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole run, shared by its workers, and never the user's own.

    Several runs share the one that OPTGRAPH_TEST_CACHE names.
    """
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.get("OPTGRAPH_TEST_CACHE", str(shared / "cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTGRAPH_CACHE_DIR", folder)
        yield


@pytest.fixture(autouse=True)
def warm_compiler(private_cache):
    keep_the_compiler()


@pytest.fixture(params=[pytest.param(b, marks=[pytest.mark.gpu] * (b == "cuda")) for b in BACKENDS])
def backend(request, monkeypatch):
    if request.param == "cuda":
        mirror.install(monkeypatch)
    return request.param


@pytest.fixture(autouse=HAS_A_CARD)
def verify_ignores_the_card(request, monkeypatch):
    """So that the tests which are not about the card see the same back ends on any machine."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("optgraph.verify.running.card.has_card", lambda: False)


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ctrl_c_raises():
    """A shell starts a job in the background with SIGINT ignored, and Python leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
