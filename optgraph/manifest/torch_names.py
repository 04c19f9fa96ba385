"""Match the names of a model's tensors through the wrappers that PyTorch puts around it.

For example, a file's "q.lora_A.weight" is the live "module._orig_mod.q.lora_A.default.weight" of a
model under DDP, `torch.compile` and PEFT. Exact spellings are tried first, then looser ones.
"""

import collections
import re
from collections.abc import Callable, Iterable

# What torch.compile, activation checkpointing and FSDP1 add. They may wrap any part of a model.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# What DDP adds. A model may have a part of this name too.
_PARALLEL = "module."
# PEFT's live names hold the adapter's name, which its files leave out.
_ADAPTER = re.compile(r"(\.lora_\w+|\.modules_to_save)\.(?!weight$|bias$)[^.]+")
_INCIDENTAL = {"module", "default", "base_layer", "modules_to_save"}


def uncompiled(name: str) -> str:
    """A name without the parts that can only be a wrapper's."""
    return _WRAPPERS.sub("", name)


def unwrapped(names: Iterable[str]) -> list[str]:
    """All of a model's names, as the unwrapped model has them.

    The prefix "module." counts as DDP's only if every name starts with it.
    """
    plain = list(map(uncompiled, names))
    while plain and all(name.startswith(_PARALLEL) for name in plain):
        plain = [name.removeprefix(_PARALLEL) for name in plain]
    return plain


def match_names(names: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """Which of `wanted` each name is, wrappers aside. A name with none, or two, is left out."""
    names, wanted = list(names), list(wanted)
    pairs: dict[str, str] = {}
    if set(names) == set(wanted):
        return dict(zip(names, names, strict=True))
    spellings: list[Callable[[list[str]], list[str]]] = [unwrapped, list, _loosest_spellings]
    for spell in spellings:
        if len(pairs) in (len(names), len(wanted)):
            return pairs
        ours = _by_spelling(names, spell(names), set(pairs))
        theirs = _by_spelling(wanted, spell(wanted), set(pairs.values()))
        pairs |= {name: theirs[spelling] for spelling, name in ours.items() if spelling in theirs}
    # One side may be the other inside a larger model, as under a head or a LightningModule.
    ours = _by_spelling(names, _loosest_spellings(names), set(pairs))
    theirs = _by_spelling(wanted, _loosest_spellings(wanted), set(pairs.values()))
    inverse = {name: other for other, name in _under_one_prefix(theirs, ours).items()}
    return pairs | max(_under_one_prefix(ours, theirs), inverse, key=len)


def _loosest_spellings(names: list[str]) -> list[str]:
    """The names without any part that a wrapper or PEFT may have added."""
    plain = (_ADAPTER.sub(r"\1", uncompiled(name)) for name in names)
    parts = (
        name.replace("magnitude_vector.weight", "magnitude_vector").split(".") for name in plain
    )
    return [".".join(part for part in name if part not in _INCIDENTAL) for name in parts]


def _by_spelling(names: list[str], spellings: list[str], taken: set[str]) -> dict[str, str]:
    """The names that are not `taken`, by their spellings. A spelling of two is left out."""
    free = [(x, name) for x, name in zip(spellings, names, strict=True) if name not in taken]
    counts = collections.Counter(spelling for spelling, _ in free)
    return {spelling: name for spelling, name in free if counts[spelling] == 1}


def _under_one_prefix(short: dict[str, str], long: dict[str, str]) -> dict[str, str]:
    """Pairs of names where `long` spells as `short` does after one common prefix.

    Both map spellings to names. The prefix that pairs the most wins, and a tie gives no pairs.
    """
    by_prefix = collections.defaultdict[str, dict[str, str]](dict)
    for spelling, name in long.items():
        for dot in re.finditer(r"\.", spelling):
            if inner := short.get(spelling[dot.end() :]):
                by_prefix[spelling[: dot.end()]][inner] = name
    best, second, *_ = sorted([*by_prefix.values(), {}, {}], key=len, reverse=True)
    return best if len(best) > len(second) else {}
