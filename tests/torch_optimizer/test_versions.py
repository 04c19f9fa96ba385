"""The least versions of torch and its hosts."""

import importlib
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch

from optgraph import OptgraphError
from optgraph.torch import AdamW
from optgraph.torch.versions import LEAST, require
from tests.support import ROOT, run_python


def test_the_docs_and_the_oldest_environment_have_the_same_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    rows = (ROOT / "docs/guides/trainers.md").read_text().splitlines()
    for package, least in LEAST.items():
        assert f"{package}=={least}" in extras["dev-oldest"]
        assert any(f"`{package}`" in row and f"| {least} |" in row for row in rows)


@pytest.mark.parametrize("version", ["2.6.0", "2.6.0a0+git1f2e", "2.10.0+cpu", "3.0.0.dev2027"])
def test_a_build_of_a_version_that_works_is_accepted(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert require("torch") is None


def test_an_older_torch_is_refused_on_import():
    run_python(
        "import pytest, torch, optgraph; torch.__version__ = '2.5.1'\n"
        "with pytest.raises(optgraph.OptgraphError, match='torch 2.6.0 or newer.* is 2.5.1'):\n"
        "    import optgraph.torch"
    )


def make_transformers_callback():
    from optgraph.torch.transformers import OptgraphCallback

    OptgraphCallback(SimpleNamespace(evaluation_loop=None))


def prepare_with_accelerate():
    from accelerate import Accelerator

    Accelerator(cpu=True).prepare(AdamW(torch.nn.Linear(2, 2).parameters()))


def validate_with_lightning():
    from optgraph.torch.lightning import OptgraphCallback
    from tests.torch_optimizer.test_lightning import OldModule

    trainer = sys.modules["pytorch_lightning"].Trainer(callbacks=[OptgraphCallback()], logger=False)
    trainer.validate(OldModule(), [0])


@pytest.mark.parametrize(
    ("package", "use"),
    [
        ("transformers", make_transformers_callback),
        ("accelerate", prepare_with_accelerate),
        ("pytorch_lightning", validate_with_lightning),
    ],
)
def test_an_older_host_is_refused_when_it_is_used(monkeypatch, package, use):
    importlib.import_module("tests.torch_optimizer.test_trainer")
    monkeypatch.setattr(importlib.import_module(package), "__version__", "0.9.9")
    with pytest.raises(OptgraphError, match=f"needs {package} .* this is 0.9.9; run: pip install"):
        use()


def test_an_older_deepspeed_is_refused_when_it_replaces_the_parameters(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(__version__="0.13.1"))
    optimizer = AdamW([weight := torch.ones(2, requires_grad=True)])
    weight.sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["params"] = [torch.ones(2, requires_grad=True)]
    with pytest.raises(OptgraphError, match="needs deepspeed 0.17.1 or newer"):
        optimizer.step()
