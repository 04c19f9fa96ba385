"""The keys of a manifest, and the function that reads each one's value.

A `Section` is a mapping of the manifest. `norm: Annotated[float | None, RANGES["clip_norm"]] =
None` says that it takes the key `norm`, whose text is read by that range. A reader raises
`ValueError`, and `None` means that the key was not given.
"""

import contextlib
import functools
import inspect
import os
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeAlias

from optgraph.base.errors import OptgraphError, brief, suggestion
from optgraph.format import limits, values
from optgraph.format.codecs import CODECS
from optgraph.format.values import RANGES
from optgraph.language import mistakes
from optgraph.language.definition import Definition
from optgraph.manifest.document import Document, Location
from optgraph.optimizers import OPTIMIZERS, owners_of

# The kind of an optimizer that is given by its `graph`.
CUSTOM = "custom"
_MOST_ERRORS_SHOWN = 8
_ROWS = values.Range(1, limits.MAX_ROWS, whole=True)
_Reader: TypeAlias = Callable[[object], object]
_annotations: Callable[..., dict[str, Any]] = functools.cache(typing.get_type_hints)


def _one_of(*options: str) -> _Reader:
    return lambda value: values.choice(value, options)


def _one_or_many(read: _Reader) -> _Reader:
    return lambda value: tuple(map(read, value if isinstance(value, list) else [value]))


def _word_or(word: str, read: _Reader) -> _Reader:
    return lambda value: values.word_or(value, [word], read)


def _codec_or(key: str, read: _Reader) -> _Reader:
    """A reader of the name of a codec that this key of `precision` takes, or else `read`."""
    return lambda value: values.word_or(value, [n for n in CODECS if key in CODECS[n].keys], read)


def _moment_dtype(value: object) -> str:
    dtype = values.dtype(value)
    if dtype == "float16":
        raise ValueError(
            "float16 would underflow: it holds nothing under 6e-8, so Adam's (1 - 0.999) g^2 is 0 "
            "for a gradient under 0.0077, and the weights blow up; bfloat16 has float32's range"
        )
    return dtype


def _kind(value: object) -> str | Definition:
    """The name of a built-in optimizer, or `CUSTOM`, or a user's rule."""
    if isinstance(value, Definition):
        return value.kind if value.is_registered else value
    _refuse_function(value)
    return values.choice(value, [*OPTIMIZERS, CUSTOM])


def _graph(value: object) -> object:
    """A rule's graph: a path, an ONNX model, or a rule itself."""
    _refuse_function(value)
    return (
        value if isinstance(value, Definition) or hasattr(value, "opset_import") else _path(value)
    )


def _refuse_function(value: object) -> None:
    if inspect.isfunction(value):
        remedy = "it is a plain function; write @custom.rule above it, and give it as `kind`"
        raise ValueError(mistakes.about(value, remedy))


def _kind_of(section: object) -> str | None:
    """The kind that a section's content names, if any. It is `CUSTOM` for any rule of a user's."""
    kind = section
    if isinstance(section, dict):
        kind = section.get("kind") or (CUSTOM if section.get("graph") is not None else None)
    if isinstance(kind, Definition):
        return kind.kind if kind.is_registered else CUSTOM
    if callable(kind):
        return CUSTOM
    return None if kind is None else str(kind).strip().lower()


def _setting(kinds: list[str], key: str, value: object) -> object:
    """A setting's value as any of these optimizers reads it. Otherwise the first one's error."""
    for kind in kinds[1:]:
        with contextlib.suppress(ValueError):
            return OPTIMIZERS[kind].read(key, value)
    return OPTIMIZERS[kinds[0]].read(key, value)


@functools.lru_cache
def _settings_of(registered: tuple[str, ...], kind: str) -> dict[str, Any]:
    """The annotation of each setting of the `registered` optimizers, as `kind` reads it."""
    keys = ["convention", *(key for name in registered for key in OPTIMIZERS[name].settings)]
    hints = {}
    for key in dict.fromkeys(keys):
        owners = [kind] if kind in owners_of(key) else owners_of(key)
        hints[key] = Annotated[Any, functools.partial(_setting, owners, key)]
    return hints


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError(f"expected a path, got {brief(value)}")
    return str(value)


Flag = Annotated[bool | None, values.flag]
Name = Annotated[str | None, values.name]
Patterns = Annotated[tuple[str, ...] | None, _one_or_many(values.name)]
Shape = Annotated[tuple[int, ...] | None, values.shape]
Dtype = Annotated[str | None, values.dtype]
Unread = Annotated[Any, lambda value: value]


class Section:
    """A mapping. Each key is annotated with its reader, or with the sections that it holds."""

    # The key that a value stands for when it is given in place of the whole mapping.
    shorthand: ClassVar[str | None] = None

    def __init__(self, **given: Any) -> None:
        vars(self).update(given)

    @classmethod
    def known_keys(cls, kind: str = "") -> dict[str, Any]:
        """The section's keys, with their annotations. `kind` is the optimizer that reads them."""
        hints = _annotations(cls, include_extras=True)
        return {key: hint for key, hint in hints.items() if key != "shorthand"}

    def given(self) -> dict[str, Any]:
        """The keys that the manifest has, with their values."""
        return vars(self)


class ModelFile(Section):
    shorthand = "path"
    path: Annotated[str, _path]
    prefix: Annotated[str, lambda text: text and values.name(text)] | None = None
    exclude: Patterns = None


class Parameter(Section):
    shorthand = "shape"
    shape: Shape = None
    dtype: Dtype = None
    tied_to: Name = None
    sparse: Flag = None


class Running(Section):
    shorthand = "shape"
    shape: Shape = None
    dtype: Dtype = None
    momentum: Annotated[float | str | None, _word_or("cumulative", RANGES["running_momentum"])] = (
        None
    )
    initial: Annotated[float | None, values.number] = None


# The keys that give a rule as a graph, and declare what a bare graph does not.
_GRAPH_KEYS = (
    *("graph", "hidden_states", "row_states", "column_states", "param_states", "scalar_states"),
    *("overall_states", "memory_buffers"),
)


class Settings(Section):
    """What the optimizer and each group may set. The further keys are the optimizers' own."""

    kind: Annotated[str | Definition | None, _kind]
    hyperparameters: dict[str, Unread] | None = None
    graph: Annotated[Any, _graph] = None
    hidden_states: Patterns = None
    row_states: Patterns = None
    column_states: Patterns = None
    param_states: Patterns = None
    scalar_states: Patterns = None
    overall_states: Patterns = None
    memory_buffers: dict[str, Annotated[float, _ROWS]] | None = None

    @classmethod
    def known_keys(cls, kind: str = "") -> dict[str, Any]:
        """The section's own keys and, unless `kind` is `CUSTOM`, those of every built-in optimizer.

        One that `kind` lacks is read as another optimizer's, and `groups.py` then refuses it by
        name.
        """
        if kind == CUSTOM:
            return super().known_keys()
        return _settings_of(tuple(OPTIMIZERS), kind) | super().known_keys()

    def settings(self) -> dict[str, Any]:
        """The given keys that are an optimizer's settings, without those such as `match`."""
        others = super().known_keys().keys() - {"hyperparameters"}
        return {key: value for key, value in self.given().items() if key not in others}

    def graph_keys(self) -> list[str]:
        """The given keys that describe a rule's graph."""
        return [key for key in _GRAPH_KEYS if getattr(self, key) is not None]


class Optimizer(Settings):
    shorthand = "kind"


class GroupPrecision(Section):
    master: Annotated[bool | str, _codec_or("master", values.flag)] = True
    grads: Annotated[str, _word_or("same", values.dtype)] = "same"
    moments: Annotated[str, _codec_or("moments", _moment_dtype)] = "float32"
    ema: Annotated[str, values.dtype] = "float32"
    products: Annotated[str | None, _one_of("float32", "16bit")] = None


class Precision(GroupPrecision):
    seed: Annotated[float, RANGES["seed"]] = 0.0


class Group(Settings):
    kind: Annotated[str | Definition | None, _kind] = None
    name: Name = None
    match: Patterns = None
    ndim: Annotated[tuple[float, ...] | None, _one_or_many(values.COUNT)] = None
    frozen: Flag = None
    precision: GroupPrecision | None = None


_ENDING = ("total_steps", "min_factor")
# What each kind of schedule takes besides `warmup_steps`.
SCHEDULE_KEYS = {
    "constant": (),
    "linear": _ENDING,
    "cosine": _ENDING,
    "wsd": (*_ENDING, "decay_steps", "decay_type"),
    "polynomial": (*_ENDING, "power"),
    "cosine_restarts": (*_ENDING, "cycles"),
    "inverse_sqrt": ("timescale",),
    "multi_step": ("milestones", "gamma"),
}


def _milestones(value: object) -> object:
    if isinstance(value, list) and len(value) > limits.MAX_MILESTONES:
        raise ValueError(f"has more than the limit of {limits.MAX_MILESTONES}")
    return _one_or_many(RANGES[values.MILESTONE])(value)


class Schedule(Section):
    shorthand = "kind"
    kind: Annotated[str, _one_of(*SCHEDULE_KEYS)]
    warmup_steps: Annotated[float, RANGES["warmup_steps"]] = 0.0
    total_steps: Annotated[float | None, RANGES["total_steps"]] = None
    min_factor: Annotated[float, RANGES["min_factor"]] = 0.0
    decay_steps: Annotated[float | None, RANGES["schedule_decay_steps"]] = None
    decay_type: Annotated[str, _one_of("cosine", "linear", "1-sqrt")] = "cosine"
    power: Annotated[float, RANGES["schedule_power"]] = 1.0
    cycles: Annotated[float, RANGES["schedule_cycles"]] = 1.0
    timescale: Annotated[float | None, RANGES["schedule_timescale"]] = None
    milestones: Annotated[tuple[float, ...], _milestones] = ()
    gamma: Annotated[float, RANGES["schedule_gamma"]] = 0.1


# What each kind of clip that adapts its limit takes, with the defaults of its package.
ADAPTIVE_CLIPS = {
    "zclip": {"norm": 1.0, "eps": 1e-6, "warmup_steps": 25.0, "alpha": 0.97, "z_thresh": 2.5},
    "adagc": {"norm": 1.0, "eps": 1e-8, "warmup_steps": 100.0, "beta": 0.98, "lambda_rel": 1.05},
}


def _clip_kind(value: object) -> str:
    """The kind of a clip. A bare number stands where that would, and so is refused here."""
    try:
        limit = values.number(value)
    except ValueError:
        return values.choice(value, list(ADAPTIVE_CLIPS))
    raise ValueError(f"expected a mapping such as {{norm: {limit:g}}}, or zclip or adagc")


class Clip(Section):
    shorthand = "kind"
    kind: Annotated[str | None, _clip_kind] = None
    norm: Annotated[float | None, RANGES["clip_norm"]] = None
    value: Annotated[float | None, RANGES["clip_value"]] = None
    scope: Annotated[str, _one_of("global", "tensor")] = "global"
    eps: Annotated[float, RANGES["clip_eps"]] = 1e-6
    warmup_steps: Annotated[float | None, RANGES["clip_warmup_steps"]] = None
    alpha: Annotated[float | None, RANGES["clip_alpha"]] = None
    z_thresh: Annotated[float | None, RANGES["clip_z_thresh"]] = None
    beta: Annotated[float | None, RANGES["clip_beta"]] = None
    lambda_rel: Annotated[float | None, RANGES["clip_lambda_rel"]] = None


class SkipSpikes(Section):
    shorthand = "enabled"
    enabled: Annotated[bool, values.flag] = True
    window: Annotated[float, values.Range(8, limits.MAX_SPIKE_WINDOW, whole=True)] = 128.0
    sigmas: Annotated[float, RANGES["spike_sigmas"]] = 6.0
    loss: Annotated[bool, values.flag] = False


def _word(value: object) -> str:
    """The name of an average, which becomes a part of its tensors' names."""
    name = values.name(value)
    if not re.fullmatch(r"[\w-]+", name) or name.isdigit():
        raise ValueError(f"expected a word such as long, got {brief(value)}")
    return name


class Ema(Section):
    name: Annotated[str | None, _word] = None
    schedule: Annotated[str, _one_of("constant", "ratio", "warm", "power", "debiased", "swa")] = (
        "constant"
    )
    decay: Annotated[float | None, RANGES["ema_decay"]] = None
    min_decay: Annotated[float, RANGES["ema_min_decay"]] = 0.0
    update_after_step: Annotated[float, RANGES["ema_update_after_step"]] = 0.0
    update_every: Annotated[float, RANGES["ema_update_every"]] = 1.0
    gamma: Annotated[float | None, RANGES["ema_gamma"]] = None
    power: Annotated[float, RANGES["ema_power"]] = 2 / 3
    sigma_rel: Annotated[float, values.SIGMA_REL] = 0.1
    precision: Dtype = None


class Manifest(Section):
    model: ModelFile | None = None
    parameters: dict[str, Parameter] | None = None
    optimizer: Optimizer | None = None
    groups: list[Group] | None = None
    schedule: Schedule | None = None
    clip: Clip | None = None
    skip_nonfinite: Annotated[bool | str | None, _word_or("tensor", values.flag)] = None
    skip_spikes: SkipSpikes | None = None
    norms: Flag = None
    ema: Ema | list[Ema] | None = None
    running_state: dict[str, Running] | None = None
    precision: Precision | None = None

    def emas(self) -> dict[Location, Ema]:
        """The averages, by their places in the manifest."""
        if isinstance(self.ema, list):
            return {("ema", place): ema for place, ema in enumerate(self.ema)}
        return {("ema",): self.ema} if self.ema else {}


def validate(document: Document) -> Manifest:
    """Read every key of a document. One `OptgraphError` lists the mistakes."""
    content = document.content
    if content is None:
        document.fail([], "the manifest is empty; `optgraph init MODEL` writes one")
    kind = None
    if isinstance(content, dict):
        tables = [content.get("parameters"), content.get("running_state")]
        if sum(len(table) for table in tables if isinstance(table, dict)) > limits.MAX_TENSORS:
            document.fail([], limits.TOO_MANY_TENSORS)
        kind = _kind_of(content.get("optimizer"))
    reading = _Reading(kind)
    manifest: Manifest = reading.read(Manifest, content, ())
    lines = [document.describe(*mistake) for mistake in reading.mistakes[:_MOST_ERRORS_SHOWN]]
    unshown = len(reading.mistakes) - len(lines)
    if unshown:
        lines.append(f"and {unshown} more")
    if lines:
        raise OptgraphError("\n".join(lines))
    return manifest


class _Reading:
    """Reads a document's values and collects the mistakes, so that one error can list them."""

    def __init__(self, kind: str | None) -> None:
        self.mistakes: list[tuple[Location, str]] = []
        self._kind = kind
        self._keys: Callable[..., Any] = functools.cache(
            lambda section, kind: section.known_keys(kind)
        )

    def read(self, hint: Any, value: Any, place: Location) -> Any:
        """A value as its annotation `hint` says to read it. After a mistake it is None."""
        origin, inner = typing.get_origin(hint), typing.get_args(hint)
        try:
            if origin is Annotated:
                return inner[1](value)
            if origin is None:
                return self._section(hint, value, place)
            if origin not in (list, dict):  # `X | None`, or `X | list[X] | None`
                is_listed = isinstance(value, list) and typing.get_origin(inner[1]) is list
                return None if value is None else self.read(inner[is_listed], value, place)
            if not isinstance(value, origin):
                expected = "a list" if origin is list else "a mapping of names"
                raise ValueError(f"expected {expected}, got {brief(value)}")
            if origin is list:
                return [self.read(inner[0], x, (*place, n)) for n, x in enumerate(value)]
            return {key: self.read(inner[1], x, (*place, key)) for key, x in value.items()}
        except ValueError as error:
            self.mistakes.append((place, str(error)))

    def _section(self, section: type[Section], content: Any, place: Location) -> Section | None:
        kind = _kind_of(content) if section is Group and isinstance(content, dict) else None
        kind = kind or self._kind
        hints = self._keys(section, kind)
        if issubclass(section, Settings) and kind == CUSTOM and isinstance(content, dict):
            # Only the rule knows its settings, so `groups.py` reads them.
            hints = dict.fromkeys(content, Unread) | hints
        if not isinstance(content, dict):
            if section.shorthand is None or content is None:
                keys = ", ".join(hints)
                raise ValueError(f"expected a mapping with keys among {keys}; got {brief(content)}")
            content = {section.shorthand: content}
        if unknown := [key for key in content if key not in hints]:
            key = unknown[0]
            own = hints
            if issubclass(section, Settings) and kind in OPTIMIZERS:
                own = [
                    x for x in hints if kind in (owners_of(x) or [kind]) and x not in _GRAPH_KEYS
                ]
            hint = suggestion(key, hints) or f"; the keys here are {', '.join(own)}"
            self.mistakes.append(((*place, key), f"unknown key {brief(key)}{hint}"))
            return None
        for key in _annotations(section, include_extras=True).keys() - content.keys():
            if not hasattr(section, key):
                self.mistakes.append((place, f"needs the key {key!r}"))
        given = (key for key in hints if key in content)
        return section(**{x: self.read(hints[x], content[x], (*place, x)) for x in given})
