"""What a step graph takes and gives, read from the graph alone and checked against the contract."""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.linear_algebra import ROUTINES
from optgraph.compiler.graph.rows import sparse_in, without_front
from optgraph.format import contract
from optgraph.format.contract import HAS_GRAD, NEXT, Count, Guard, Norms, Role, owner_of, role_of
from optgraph.format.matrices import Matrices
from optgraph.format.spec import Tensor, scales_shape
from optgraph.language.graphs import functions
from optgraph.language.linear_algebra import FUNCTIONS

# The length of an axis, or its name in the graph.
Dim = TypeVar("Dim", bound=int | str)

_SMALL_STATE = (Role.COUNT, Role.SCALAR, Role.OVERALL)
_DTYPES: dict[int, str] = {helper.np_dtype_to_tensor_dtype(t): n for n, t in dtypes.NUMPY.items()}
_NORMS = (Norms.GRAD, Norms.UPDATE, Norms.PARAM)
_REPORTS = ("applied", "lr", "grad_norm", *_NORMS, Norms.ARE_FINITE)
_WINDOWS = (Guard.NORMS.values, Guard.LOSSES.values)
# The dtype and the rank of the small values whose names the contract fixes.
_FIXED = {"applied": ("bool", 0), "lr": ("float64", 1), "grad_norm": ("float64", 0)}
_FIXED |= {HAS_GRAD: ("bool", 1), Count.STEPS: ("int64", 1), Count.RUNNING: ("int64", 1)}
_FIXED |= dict.fromkeys((Count.APPLIED, Count.SKIPPED, Count.EMA), ("int64", 0))
_FIXED |= dict.fromkeys((*_NORMS, *_WINDOWS), ("float64", 1)) | {Norms.ARE_FINITE: ("bool", 1)}


class Interface:
    """A step graph with its declared inputs, outputs, tensors and groups.

    Its `model` takes a dense gradient and masks in the place of a table's rows.

    Making one raises `OptgraphError` unless the graph keeps the contract. `label` names the graph
    in messages.
    """

    tensors: list[str]
    groups: list[str]
    running: list[str]

    def __init__(self, model: onnx.ModelProto, label: str) -> None:
        self.model, self.label = model, label
        if not model.HasField("graph"):
            raise OptgraphError(f"{label}: not an ONNX model")
        self._read_metadata()
        try:
            self.model = model = without_front(model)
            #: The dtype of each table's values.
            self.sparse = sparse_in(model)
        except OptgraphError as error:
            self._refuse(str(error))
        self.inputs = {value.name: self._described(value) for value in model.graph.input}
        self.outputs = {value.name: self._described(value) for value in model.graph.output}
        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise OptgraphError(f"{label}: not valid ONNX: {str(error).strip()[:400]}") from None
        self.defaults = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in model.graph.initializer
            if tensor.name in self.inputs
        }
        self._check_names()

    def entries(self, name: str) -> list[str] | None:
        """The tensors, groups or places that a small vector has an entry for, and else None."""
        name = name.removeprefix(NEXT)
        described = self.inputs.get(name) or self.outputs[name]
        if contract.is_tensor(name) or not described.shape:
            return None
        if name in (HAS_GRAD, *_NORMS, Norms.ARE_FINITE) or contract.is_by_parameter(name):
            return self.tensors
        if name in _WINDOWS:
            return [f"place {number}" for number in range(described.size)]
        is_of_running = name in (Count.RUNNING, Role.HYPER.of("running_momentum"))
        return self.running if is_of_running else self.groups

    def packed(self) -> set[str]:
        """The tensors that have packed state."""
        return {owner_of(name) for name, x in self.inputs.items() if x.dtype in dtypes.PACKED}

    def rows(self, name: str) -> int:
        """The number of rows of a memory buffer, and 0 for any other value."""
        name = name.removeprefix(NEXT)
        if not name.startswith(contract.CUSTOM_SLOT) or owner_of(name) in self.matrices:
            return 0
        shape, parameter = self.inputs[name].shape, self.inputs.get(Role.PARAM.of(owner_of(name)))
        return shape[0] if parameter and len(shape) > len(parameter.shape) else 0

    def keys(self, name: str) -> Sequence[str | None]:
        """The `entries` of a small vector, and a single None for any other value."""
        entries = self.entries(name)
        return [None] if entries is None else entries

    def rename_groups_after(self, other: "Interface") -> None:
        """Give each group the name that the group with the same members has in `other`."""
        mine, theirs = self.members(), other.members()
        names = {members: name for name, members in theirs.items() if members}
        renamed = [names.get(mine[name], name) for name in self.groups]
        if len(set(renamed)) == len(renamed):
            self.groups = renamed

    def reshape(
        self, old: Mapping[str, tuple[int, ...]], new: Mapping[str, tuple[int, ...]]
    ) -> None:
        """Update the inputs' shapes to those of the graph that `shrink` makes of this one."""
        for name, x in self.inputs.items():
            if contract.is_tensor(name):
                self.inputs[name] = replace(
                    x, shape=resized(name, x.shape, old, new, self.matrices)
                )

    @functools.cached_property
    def routines(self) -> set[str]:
        """The routines of linear algebra that the graph has."""
        return set(functions.defined_in(self.model).values()) & ROUTINES.keys()

    @functools.cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        """The nodes of the graph and of its functions, but for those of linear algebra."""
        known = functions.defined_in(self.model)
        bodies = (x.node for x in self.model.functions if x.name not in known)
        return [node for body in (self.model.graph.node, *bodies) for node in body]

    def has_products(self, owner: str | None) -> bool:
        """Whether a tensor's update involves matrix products or decompositions."""
        return owner in self._multiplied

    @functools.cached_property
    def _multiplied(self) -> set[str]:
        """The matrices that reach a call of a function that multiplies or decomposes."""
        nodes = ((f.name, x.op_type) for f in self.model.functions for x in f.node)
        names = {name for name, op in nodes if op == "MatMul" or op in FUNCTIONS}
        producers = {output: node for node in self.model.graph.node for output in node.output}
        owners, seen = set(), set()
        waiting = [x for node in self.model.graph.node if node.op_type in names for x in node.input]
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                if role_of(name) is Role.PARAM:
                    owners.add(owner_of(name))
                if name in producers:
                    waiting += producers[name].input
        return owners & self.matrices.keys()

    def group_of(self) -> dict[str, str]:
        """The name of each tensor's group."""
        pairs = zip(self.tensors, self._tensor_groups, strict=True)
        return {tensor: self.groups[index] for tensor, index in pairs}

    def default_values(self) -> dict[tuple[str, str | None], float]:
        """The default of each small input, by its name and its entry."""
        return {
            (name, entry): float(value)
            for name, array in self.defaults.items()
            if not contract.is_tensor(name)
            for entry, value in zip(self.keys(name), array.flat, strict=True)
        }

    def members(self) -> dict[str, frozenset[str]]:
        """The tensors of each group."""
        members: dict[str, set[str]] = {name: set() for name in self.groups}
        for tensor, group in self.group_of().items():
            members[group].add(tensor)
        return {name: frozenset(tensors) for name, tensors in members.items()}

    def _refuse(self, reason: str) -> NoReturn:
        raise OptgraphError(f"{self.label}: not a step graph: {reason}")

    def _read_metadata(self) -> None:
        """Read the lists of tensors, groups and running states that the graph carries."""
        stored = {entry.key: entry.value for entry in self.model.metadata_props}
        if not any(key.startswith(contract.DOMAIN) for key in stored):
            self._refuse("if it is a model, `optgraph init` writes a manifest for it")
        self.matrices, found = contract.matrices_in(stored), {}
        for key in ("contract", "tensors", "groups", "running", "tensor_groups"):
            try:
                found[key] = json.loads(stored[f"{contract.DOMAIN}.{key}"])
            except (KeyError, ValueError, RecursionError):
                self._refuse(f"its metadata lacks {contract.DOMAIN}.{key}")
            if found["contract"] != contract.VERSION:
                self._refuse(f"it has contract {found['contract']}, not {contract.VERSION}")
            kind = int if key == "tensor_groups" else str
            is_list = isinstance(found[key], list) and all(type(x) is kind for x in found[key])
            if key != "contract" and not is_list:
                self._refuse(f"{contract.DOMAIN}.{key} is malformed")
        self.tensors = found["tensors"]
        self.groups = found["groups"]
        self.running = found["running"]
        self._tensor_groups: list[int] = found["tensor_groups"]
        if any(len(set(x)) < len(x) for x in (self.groups, self.tensors + self.running)):
            self._refuse("its metadata repeats a name")
        in_range = set(self._tensor_groups) <= set(range(len(self.groups)))
        if len(self._tensor_groups) != len(self.tensors) or not in_range:
            self._refuse("its metadata does not give each tensor a group")

    def _described(self, value: onnx.ValueInfoProto) -> Tensor:
        """The shape and dtype of an input or output. A statistic's shape is one replica's."""
        tensor = value.type.tensor_type
        dims = tensor.shape.dim[1:] if role_of(value.name) is Role.STAT else tensor.shape.dim
        is_fixed = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
        if tensor.elem_type not in _DTYPES or not tensor.HasField("shape") or not is_fixed:
            self._refuse(f"{value.name!r} needs a fixed shape and one of {', '.join(dtypes.NUMPY)}")
        return Tensor(value.name, tuple(dim.dim_value for dim in dims), _DTYPES[tensor.elem_type])

    def _check_names(self) -> None:
        """Refuse a graph whose inputs and outputs are not those of the contract."""
        owners = {*self.tensors, *self.running}
        for name, described in self.inputs.items():
            if role_of(name) is Role.NAMED:
                fits = owner_of(name) in self.sparse and described.dtype == "bool"
            elif contract.is_tensor(name):
                types = dtypes.FLOATS | (dtypes.PACKED if role_of(name) is Role.SLOT else {})
                fits = owner_of(name) in owners and described.dtype in types
            else:
                fits = name == HAS_GRAD or role_of(name) in (*_SMALL_STATE, Role.HYPER)
            if not fits:
                self._refuse(f"the input {name!r} is not in the contract")
        lasting = (*contract.WEIGHTS, Role.SLOT, *_SMALL_STATE)
        state = [name for name in self.inputs if role_of(name) in lasting]
        needed = [*map(Role.PARAM.of, self.tensors), *map(Role.RUNNING.of, self.running)]
        if lacking := [name for name in [*needed, Count.APPLIED] if name not in self.inputs]:
            self._refuse(f"it lacks the input {listing(lacking)}")
        expected = dict.fromkeys(["applied", *(NEXT + name for name in state)])
        if lacking := [name for name in expected if name not in self.outputs]:
            self._refuse(f"it lacks the output {listing(lacking)}")
        if extra := [n for n in self.outputs if n not in expected and n not in _REPORTS]:
            self._refuse(f"the output {listing(extra)} is not in the contract")
        for name in state:
            if _dtype_and_shape(self.inputs[name]) != _dtype_and_shape(self.outputs[NEXT + name]):
                self._refuse(f"{NEXT + name!r} differs from {name!r} in dtype or shape")
        for name, described in (self.inputs | self.outputs).items():
            declared = described.dtype, len(described.shape)
            dtype, rank = _FIXED.get(name, declared)
            if (dtype, rank) != declared:
                self._refuse(f"{name!r} should be a {dtype} {'vector' if rank else 'scalar'}")
            entries = self.entries(name)
            if entries is not None and described.shape != (len(entries),):
                self._refuse(f"{name!r} should have the shape [{len(entries)}]")


def resized(
    name: str,
    shape: tuple[Dim, ...],
    old: Mapping[str, tuple[int, ...]],
    new: Mapping[str, tuple[int, ...]],
    matrices: Mapping[str, Matrices],
) -> tuple[Dim | int, ...]:
    """The shape of a state tensor after its owner's shape has changed from `old` to `new`."""
    owner = owner_of(name)
    if contract.is_scales(name):
        return scales_shape(new[owner])
    if owner in matrices:
        return matrices[owner].shape_of(contract.key_of(name), new[owner])
    return (*shape[: len(shape) - len(old[owner])], *new[owner])


def owner_and_slot(name: str, entry: str | None = None) -> tuple[str | None, str]:
    """Split an output's name for messages: "next_m/w" gives ("w", "m").

    A small value belongs to its `entry`, and keeps its whole name as the slot.
    """
    name = name.removeprefix(NEXT)
    if not contract.is_tensor(name):
        return entry, name
    slot, owner = contract.split_name(name)
    return owner, slot


def _dtype_and_shape(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def differences(a: Interface, b: Interface) -> Iterator[tuple[str, str]]:
    """Each value that two graphs declare differently, and how. Settings come first."""

    def each(mine: object, theirs: object) -> str:
        return f"{mine} in {a.label}, and {theirs} in {b.label}"

    for (name, old, new), entries in _changed_defaults(a, b).items():
        is_everywhere = len(entries) == len(a.keys(name))
        kind = "the group " if a.entries(name) is a.groups else ""
        owners = "" if is_everywhere else f" of {kind}{listing(entries, 4)}"
        setting = owner_of(name) if role_of(name) is Role.HYPER else f"the default of {name!r}"
        yield name, f"{setting}{owners} is {each(old, new)}"
    for name in dict.fromkeys([*a.sparse, *b.sparse]):
        if a.sparse.get(name) != b.sparse.get(name):
            kinds = (f"sparse {x.sparse[name]}" if name in x.sparse else "dense" for x in (a, b))
            yield Role.GRAD.of(name), f"the gradient of {name!r} is {each(*kinds)}"
    for one, other in ((a, b), (b, a)):
        names = [*one.inputs, *(name for name in _REPORTS if name in one.outputs)]
        names = [name for name in names if role_of(name) is not Role.NAMED]
        only = [name for name in names if name not in other.inputs and name not in other.outputs]
        if only:
            yield only[0], f"only {one.label} has {listing(only, 4)}"
    for name, mine in a.inputs.items():
        theirs = b.inputs.get(name, mine)
        is_vector = a.entries(name) is not None and len(theirs.shape) == 1 and name not in _WINDOWS
        if mine.dtype != theirs.dtype or (mine.shape != theirs.shape and not is_vector):
            yield name, f"{name!r} is {each(_dtype_and_shape(mine), _dtype_and_shape(theirs))}"
        elif name in b.inputs and (name in a.defaults) != (name in b.defaults):
            yield name, f"{name!r} has a default in only one of them"
    for name in filter(contract.is_tensor, a.defaults):
        if not np.array_equal(a.defaults[name], b.defaults.get(name, a.defaults[name])):
            yield name, f"{name!r} has different defaults"
    for name in a.matrices.keys() & b.matrices.keys():
        counts = a.matrices[name].batch_axes, b.matrices[name].batch_axes
        if counts[0] != counts[1]:
            yield Role.PARAM.of(name), f"the count of batch axes of {name!r} is {each(*counts)}"
        splits = [[rows for rows, _ in x.matrices[name].pieces] or "off" for x in (a, b)]
        if splits[0] != splits[1]:
            yield Role.PARAM.of(name), f"split_rows of {name!r} is {each(*splits)}"
    groups = b.group_of()
    for tensor, group in a.group_of().items():
        if (moved := groups.get(tensor, group)) != group:
            places = each(repr(group), repr(moved))
            yield Role.PARAM.of(tensor), f"{tensor!r} is in the group {places}"


def _changed_defaults(a: Interface, b: Interface) -> dict[tuple[str, str, str], list[str | None]]:
    """The entries whose default differs, by the input's name and the two values as text."""
    changes: dict[tuple[str, str, str], list[str | None]] = {}
    defaults = b.default_values()
    for (name, entry), value in a.default_values().items():
        changed = defaults.get((name, entry), value)
        if changed != value and not (math.isnan(changed) and math.isnan(value)):
            old, new = (str(x).removesuffix(".0") for x in (value, changed))
            changes.setdefault((name, old, new), []).append(entry)
    return changes
