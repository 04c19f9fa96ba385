"""A rule as one ONNX model, which is what its file and its pickle hold.

The model's graph is the rule with its default switches. Its metadata has the rule's signature, and
the graphs for other switches and for tall matrices.
"""

import contextlib
import itertools
import json
import os
from dataclasses import asdict, replace

import onnx
from google.protobuf.message import DecodeError

from optgraph.base import files
from optgraph.base.errors import OptgraphError
from optgraph.format.contract import DOMAIN
from optgraph.language import signature
from optgraph.language.definition import Definition, Form
from optgraph.language.graphs import forms

_SIGNATURE, _FORMS = f"{DOMAIN}.signature", f"{DOMAIN}.forms"
# So many choices of the switches are traced for a file. Five flags have that many.
_MOST_COMBINATIONS = 32


def as_model(definition: Definition) -> onnx.ModelProto:
    """The model of a rule, with each form that has been used or that its switches list."""
    if definition.is_registered:
        definition = replace(definition, is_registered=False, forms={})
    default, _ = definition.form_for({})
    choices = definition.choices()
    combinations = itertools.islice(itertools.product(*choices.values()), _MOST_COMBINATIONS)
    for given in (
        *forms.nearest_settings(definition),
        *(dict(zip(choices, chosen, strict=True)) for chosen in combinations),
    ):
        with contextlib.suppress(Exception):  # A rule may refuse a choice in any way.
            definition.form_for(given)

    main, *_ = default.graphs.values()
    stored = {}
    for key, form in definition.forms.items():
        graphs = {view: None if x == main else x for view, x in form.graphs.items()}
        stored[key] = asdict(form) | {"graphs": graphs}
    model = forms.decoded(main)
    metadata = {_SIGNATURE: signature.as_text(definition), _FORMS: json.dumps(stored)}
    onnx.helper.set_model_props(model, metadata)
    return model


def save(definition: Definition, path: str | os.PathLike[str]) -> None:
    target = files.as_path(path)
    if target.suffix == ".onnxtxt":
        raise OptgraphError(f"{target}: a rule is saved in ONNX's binary form; name the file .onnx")
    data = as_model(definition).SerializeToString(deterministic=True)
    try:
        with files.replacing(target) as file:
            file.write(data)
    except OSError as error:
        raise OptgraphError(f"{target}: cannot write: {error.strerror}") from None


def has_signature(model: onnx.ModelProto) -> bool:
    """Whether a model is a saved rule, and not a bare graph."""
    return any(entry.key == _SIGNATURE for entry in model.metadata_props)


def from_model(model: onnx.ModelProto) -> Definition:
    """The rule that `as_model` wrote. Its formula is worked out anew, from the graphs."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    definition = signature.from_text(metadata[_SIGNATURE])
    plain = onnx.ModelProto()
    plain.CopyFrom(model)
    del plain.metadata_props[:]
    main = forms.encoded(plain)
    try:
        for key, form in signature.with_tuples(json.loads(metadata[_FORMS])).items():
            graphs = {view: x or main for view, x in form["graphs"].items()}
            if max(forms.decoded(x).ByteSize() for x in graphs.values()) > forms.MOST_BYTES:
                raise OptgraphError("is larger than the limit of 1 MiB for a rule")
            definition.forms[key] = Form(**form | {"graphs": graphs})
        definition.form_for({})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, DecodeError):
        raise OptgraphError("the rule's metadata is damaged, or that of a newer optgraph") from None
    return definition


def unpickled(data: bytes) -> Definition:
    """The rule in a pickle. Pickles name this function, so it must not move."""
    return from_model(onnx.ModelProto.FromString(data))
