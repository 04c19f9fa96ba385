"""Finds the modules around a parameter, which itself leads to none of them.

An optimizer is given only parameters. Yet the step in backward needs their DDP wrapper, and an
export of the average needs their model's buffers. So torch's global registration hooks note each
module that is given a parameter or a child. They run as a model is built, and not in its forward.

Those hooks miss a model that was built before this package was imported, and one that was copied
or unpickled. `watch_for_model` catches such a model at its next forward.
"""

import weakref

import torch
from torch import nn
from torch.nn.modules import module as torch_module

# By `id`, since a module may define its own equality. The oldest comes first.
_modules = weakref.WeakValueDictionary[int, nn.Module]()
# A parameter whose model has not appeared within this many calls of modules is taken to have none.
_MOST_CALLS = 10_000


def known_modules() -> list[nn.Module]:
    """Returns the living modules that have been noted, with the newest first."""
    # A copy of the references, since another thread may be building a model.
    modules = (reference() for reference in reversed(_modules.valuerefs()))
    return [module for module in modules if module is not None]


def note_model(model: nn.Module) -> None:
    """Makes a model and all its parts known."""
    for module in model.modules():
        _modules[id(module)] = module


def watch_for_model(parameter: torch.Tensor, owner: object) -> None:
    """If no known module holds the parameter, notes the first that is called and does.

    A global forward hook slows every module and makes `torch.compile` warn, so this one is there
    only until it has found the model, and at most for as long as `owner` lives.
    """
    if not isinstance(parameter, nn.Parameter) or has_known_module(parameter):
        return
    wanted, calls = id(parameter), 0

    def before_forward(module: nn.Module, inputs: object) -> None:
        nonlocal calls
        if torch.compiler.is_compiling():
            return
        calls += 1
        # The outermost module is called first, so this notes its wrappers too.
        is_found = wanted in map(id, module.parameters())
        if is_found:
            note_model(module)
        if is_found or calls >= _MOST_CALLS:
            handle.remove()

    handle = torch_module.register_module_forward_pre_hook(before_forward)
    weakref.finalize(owner, handle.remove)


def has_known_module(parameter: nn.Parameter) -> bool:
    """Whether any noted module holds the parameter."""
    candidates = known_modules()
    if any(_holds(module, parameter, recurse=False) for module in candidates):
        return True
    # It may be in a copied layer of a known model, as those of `nn.TransformerEncoder` are.
    holders = [module for module in candidates if _holds(module, parameter, recurse=True)]
    for module in holders:
        note_model(module)
    return bool(holders)


def _holds(module: nn.Module, parameter: nn.Parameter, recurse: bool) -> bool:
    # The base class's method, since a subclass may take other arguments.
    return any(x is parameter for _, x in nn.Module.named_parameters(module, recurse=recurse))


def _on_registration(module: nn.Module, name: str, member: object) -> None:
    # A forward may build a module, as by slicing a Sequential, and torch.compile traces that.
    if not torch.compiler.is_compiling():
        _modules[id(module)] = module


torch_module.register_module_module_registration_hook(_on_registration)
torch_module.register_module_parameter_registration_hook(_on_registration)
