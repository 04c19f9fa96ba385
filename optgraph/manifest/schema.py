"""The keys of a manifest and the type of each. `None` means that a key was not given."""

import functools
import os
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator
from pydantic_core import ErrorDetails

from optgraph.base.errors import OptgraphError, brief, suggestion
from optgraph.compiler.codecs import CODECS
from optgraph.compiler.optimizers import OPTIMIZERS, owners_of
from optgraph.format import limits, values
from optgraph.format.values import RANGES
from optgraph.manifest.document import Document

_MOST_ERRORS_SHOWN = 8
_ROWS = values.Range(1, limits.MAX_ROWS, whole=True)


def _one_of(*options: str) -> PlainValidator:
    return PlainValidator(lambda value: values.choice(value, options))


def _one_or_many(read: Callable[[Any], Any]) -> PlainValidator:
    def read_all(value: Any) -> tuple[Any, ...]:
        return tuple(map(read, value if isinstance(value, list) else [value]))

    return PlainValidator(read_all)


def _word_or(words: tuple[str, ...], read: Callable[[Any], Any]) -> PlainValidator:
    return PlainValidator(lambda value: values.word_or(value, words, read))


def _codec_or(key: str, read: Callable[[Any], Any]) -> PlainValidator:
    def read_either(value: Any) -> Any:
        return values.word_or(value, [name for name, x in CODECS.items() if key in x.keys], read)

    return PlainValidator(read_either)


def _ranged(key: str) -> PlainValidator:
    return PlainValidator(lambda value: RANGES[key](value))


def _moment_dtype(value: Any) -> str:
    if (dtype := values.dtype(value)) == "float16":
        raise ValueError(
            "float16 would underflow: it holds nothing under 6e-8, so Adam's (1 - 0.999) g^2 is 0 "
            "for a gradient under 0.0077, and the weights blow up; bfloat16 has float32's range"
        )
    return dtype


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError(f"expected a path, got {brief(value)}")
    return str(value)


Flag = Annotated[bool | None, PlainValidator(values.flag)]
Name = Annotated[str | None, PlainValidator(values.name)]
Patterns = Annotated[tuple[str, ...] | None, _one_or_many(values.name)]
Shape = Annotated[tuple[int, ...] | None, PlainValidator(values.shape)]
Dtype = Annotated[str | None, PlainValidator(values.dtype)]


class _UnknownKey(ValueError):
    def __init__(self, key: str, valid: list[str]) -> None:
        hint = suggestion(key, valid) or f"; the keys here are {', '.join(valid)}"
        super().__init__(f"unknown key {brief(key)}{hint}")
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    # The key that a value stands for when it is given in place of the whole mapping.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any, info: Any) -> Any:
        if not isinstance(content, dict):
            if cls.shorthand is None or content is None:
                keys = ", ".join(cls.known_keys())
                raise ValueError(f"expected a mapping with keys among {keys}; got {brief(content)}")
            content = {cls.shorthand: content}
        for key in content:
            if key not in cls.__pydantic_fields__ and key not in cls.known_keys():
                raise _UnknownKey(key, cls.known_keys())
        return cls._prepared(content, info.context)

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def _prepared(cls, content: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
        return content

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


class ModelFile(Section):
    shorthand = "path"
    path: Annotated[str, PlainValidator(_path)]
    prefix: Annotated[str, PlainValidator(lambda text: text and values.name(text))] | None = None
    exclude: Patterns = None


class Parameter(Section):
    shorthand = "shape"
    shape: Shape = None
    dtype: Dtype = None
    tied_to: Name = None


class Running(Section):
    shorthand = "shape"
    shape: Shape = None
    dtype: Dtype = None
    momentum: Annotated[
        float | str | None, _word_or(("cumulative",), RANGES["running_momentum"])
    ] = None
    initial: Annotated[float | None, PlainValidator(values.number)] = None


class Settings(Section):
    """What the optimizer and each group may set. The further keys are the optimizers' own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, PlainValidator(lambda read: read())]]
    hyperparameters: dict[str, Annotated[float, PlainValidator(values.number)]] | None = None

    @classmethod
    def known_keys(cls) -> list[str]:
        settings = (key for optimizer in OPTIMIZERS.values() for key in optimizer.settings)
        return ["convention", *dict.fromkeys(settings), *cls.model_fields]

    @classmethod
    def _prepared(cls, content: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
        """Each setting with its reader, which is the kind's own if the kind has the setting."""
        kind = context.setdefault("kind", str(content.get("kind")).strip().lower())
        for key in (content := dict(content)).keys() - cls.model_fields:
            owners = owners_of(key)
            owner = OPTIMIZERS[kind if kind in owners else owners[0]]
            content[key] = functools.partial(owner.read, key, content[key])
        return content

    def settings(self) -> dict[str, Any]:
        given = self.given()
        return {key: given[key] for key in Settings.known_keys() if key in given}


class Optimizer(Settings):
    shorthand = "kind"
    kind: Annotated[str, PlainValidator(lambda kind: values.choice(kind, list(OPTIMIZERS)))]
    graph: Annotated[
        Any, PlainValidator(lambda x: x if hasattr(x, "opset_import") else _path(x))
    ] = None
    hidden_states: Patterns = None
    memory_buffers: dict[str, Annotated[float, PlainValidator(lambda x: _ROWS(x))]] | None = None


class GroupPrecision(Section):
    master: Annotated[bool | str, _codec_or("master", values.flag)] = True
    grads: Annotated[str, _word_or(("same",), values.dtype)] = "same"
    moments: Annotated[str, _codec_or("moments", _moment_dtype)] = "float32"
    ema: Annotated[str, PlainValidator(values.dtype)] = "float32"


class Precision(GroupPrecision):
    seed: Annotated[float, _ranged("seed")] = 0.0


class Group(Settings):
    name: Name = None
    match: Patterns = None
    ndim: Annotated[tuple[float, ...] | None, _one_or_many(values.COUNT)] = None
    frozen: Flag = None
    precision: GroupPrecision | None = None


class Schedule(Section):
    shorthand = "kind"
    kind: Annotated[str, _one_of("constant", "linear", "cosine")]
    warmup_steps: Annotated[float, _ranged("warmup_steps")] = 0.0
    total_steps: Annotated[float | None, _ranged("total_steps")] = None
    min_factor: Annotated[float, _ranged("min_factor")] = 0.0


class Clip(Section):
    norm: Annotated[float | None, _ranged("clip_norm")] = None
    value: Annotated[float | None, _ranged("clip_value")] = None
    scope: Annotated[str, _one_of("global", "tensor")] = "global"
    eps: Annotated[float, _ranged("clip_eps")] = 1e-6


class Ema(Section):
    schedule: Annotated[str, _one_of("constant", "ratio", "warm", "power", "debiased", "swa")] = (
        "constant"
    )
    decay: Annotated[float | None, _ranged("ema_decay")] = None
    min_decay: Annotated[float, _ranged("ema_min_decay")] = 0.0
    update_after_step: Annotated[float, _ranged("ema_update_after_step")] = 0.0
    update_every: Annotated[float, _ranged("ema_update_every")] = 1.0
    gamma: Annotated[float | None, _ranged("ema_gamma")] = None
    power: Annotated[float, _ranged("ema_power")] = 2 / 3
    # Past 0.2886 the profile's exponent would be negative.
    sigma_rel: Annotated[float, PlainValidator(lambda x: values.Range(1e-4, 0.2886)(x))] = 0.1


class Manifest(Section):
    model: ModelFile | None = None
    parameters: dict[str, Parameter] | None = None
    optimizer: Optimizer | None = None
    groups: list[Group] | None = None
    schedule: Schedule | None = None
    clip: Clip | None = None
    skip_nonfinite: Flag = None
    ema: Ema | None = None
    running_state: dict[str, Running] | None = None
    precision: Precision | None = None


def validate(document: Document) -> Manifest:
    content = document.content
    if content is None:
        document.fail([], "the manifest is empty; `optgraph init MODEL` writes one")
    if isinstance(content, dict):
        tables = [content.get("parameters"), content.get("running_state")]
        if sum(len(table) for table in tables if isinstance(table, dict)) > limits.MAX_TENSORS:
            document.fail([], limits.TOO_MANY_TENSORS)
    try:
        return Manifest.model_validate(content, context={})
    except ValidationError as failure:
        errors = failure.errors()
    lines = [_describe(document, error) for error in errors[:_MOST_ERRORS_SHOWN]]
    if len(errors) > len(lines):
        lines.append(f"and {len(errors) - len(lines)} more")
    raise OptgraphError("\n".join(lines))


def _describe(document: Document, error: ErrorDetails) -> str:
    location, cause = error["loc"], error.get("ctx", {}).get("error")
    if isinstance(cause, _UnknownKey):
        return document.describe([*location, cause.key], str(cause))
    if error["type"] == "missing":
        return document.describe(location[:-1], f"needs the key {location[-1]!r}")
    expected = {"dict_type": "a mapping of names", "list_type": "a list"}.get(error["type"])
    if expected:
        return document.describe(location, f"expected {expected}, got {brief(error['input'])}")
    return document.describe(location, str(cause or error["msg"]))
