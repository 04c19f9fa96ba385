"""Gives each optimizer's reference its tensors, its numbers and its sums over all tensors."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph import optimizers
from optgraph.base.dtypes import Array
from optgraph.format.contract import CUSTOM_SLOT, OVERALL, TERM, Count, Role
from optgraph.format.matrices import ELEMENT
from optgraph.format.spec import Parameter, Rule, Spec
from optgraph.reference.values import Values, flushed


class Rules:
    """The rules of one step, for the tensors that have a gradient in `grads`.

    Making it takes the sums over all tensors, and advances the states that a rule's tensors share.
    """

    def __init__(
        self,
        spec: Spec,
        state: Mapping[str, Array],
        hyper: Mapping[str, Array],
        values: Values,
        grads: Mapping[int, Array],
    ) -> None:
        self._spec, self._state, self._hyper = spec, state, hyper
        self._values, self._grads = values, grads
        self._rules = [x for p in spec.parameters if (x := spec.groups[p.group].rule)]
        self._sums = collections.defaultdict[Rule, Any](lambda: collections.defaultdict(float))
        names = (Role.OVERALL.of(word) for rule in self._rules for word in rule.overall)
        self._overall = {name: state[name].copy() for name in names}

        terms = {index: self._run(index)[1] for index in grads if self._rules[index].sums_all}
        for index, results in terms.items():
            for key in (key for key in results if key.startswith(TERM)):
                self._sums[self._rules[index]][OVERALL + key.removeprefix(TERM)] += results[key]
        for rule in {self._rules[index] for index in grads if self._rules[index].overall}:
            results = self._run(self._rules.index(rule))[1]
            for word in rule.overall:
                state[Role.OVERALL.of(word)][...] = results[word]

    def update(self, index: int, named: Array | None = None) -> Array | None:
        """Step the parameter with this index, and return its new value before any rounding.

        An empty matrix has none. `named` is the mask of a sparse gradient.
        """
        parameter, rule = self._spec.parameters[index], self._rules[index]
        is_void = parameter.matrices and not parameter.size
        if is_void and not rule.scalars:
            return None
        p, results = self._run(index)
        for word in rule.scalars:
            self._state[Role.SCALAR.of(word)][index] = results[word]
        if is_void:
            return None
        optimizer, numbers = optimizers.of_rule(rule), self._numbers(index)
        named = None if optimizer.steps_all_rows(rule) else named
        p, starts = np.reshape(p, parameter.shape), dict[str, Array]()
        if named is not None:
            p = np.where(named, p, self._values.read("param", parameter))
            starts = self._starts(index) if numbers["step"] == 1 else {}
        self._values.write("param", parameter, p, named)
        guards = optimizer.guards(rule, self._spec.groups[parameter.group].hyper)
        eps = 0 if guards is None else min((numbers[key] for key in guards), default=np.inf)
        for slot in parameter.moments(rule):
            new = np.reshape(results[slot.removeprefix(CUSTOM_SLOT)], parameter.shape_of(slot))
            # Without guards a square is stored as it is, like any other moment.
            holds = "moment" if guards is None else optimizer.slot(slot).holds
            if named is not None and slot in starts:
                new = np.where(named, new, starts[slot])
            wide = flushed(holds, parameter.slots[slot], new, eps)
            self._values.write(slot, parameter, wide, None if slot in starts else named)
        return p

    def _starts(self, index: int) -> dict[str, Array]:
        """The states that a first step gives to all rows of a table, named or not."""
        parameter, rule = self._spec.parameters[index], self._rules[index]
        optimizer, starts = optimizers.of_rule(rule), {}
        for slot in parameter.moments(rule):
            start = optimizer.slot(slot).start
            if least := optimizer.starts_at_least.get(slot.removeprefix(CUSTOM_SLOT)):
                old = self._values.read(slot, parameter)
                starts[slot] = np.maximum(old, self._numbers(index)[least])
            elif start == "param":
                starts[slot] = self._values.read("param", parameter)
            elif start:
                starts[slot] = np.array(start)
        return starts

    def evaluated(self, index: int, p: Array) -> Array:
        """What `eval()` would make of these weights."""
        parameter = self._spec.parameters[index]
        modes = self._spec.groups[parameter.group].traits.modes
        if not (modes and self._state[Count.STEPS][index]):
            return p
        share = modes.share(self._numbers(index), is_training=False)
        towards = self._values.read(modes.towards, parameter)
        return np.where(np.isinf(p), p + towards, (1 - share) * p + share * towards)

    def _run(self, index: int) -> tuple[Array, dict[str, Array]]:
        """The next weight and states of one parameter, by its reference. Nothing is stored."""
        parameter, rule = self._spec.parameters[index], self._rules[index]

        def seen(x: Array, slot: str = "param") -> Array:
            view = parameter.matrices
            is_whole = view and view.extent_of(slot) == ELEMENT
            return x.reshape(view.seen(parameter.shape)) if view and is_whole else x

        states = {
            slot.removeprefix(CUSTOM_SLOT): seen(self._values.read(slot, parameter), slot)
            for slot in parameter.moments(rule)
        }
        states |= {word: self._state[Role.SCALAR.of(word)][index] for word in rule.scalars}
        states |= {word: self._overall[Role.OVERALL.of(word)] for word in rule.overall}
        p = seen(self._values.read("param", parameter))
        g = seen(self._grads[index]) if index in self._grads else np.zeros_like(p)
        numbers = self._numbers(index) | self._sums[rule]
        optimizer = optimizers.of_rule(rule)
        if pieces := optimizer.pieces_of(rule, parameter):
            return _in_pieces(rule, pieces, p, g, states, numbers), states
        own_rule = optimizer.rule_for(rule, parameter)
        return optimizer.reference(own_rule, p, g, states, numbers), states

    def _numbers(self, index: int) -> dict[str, Any]:
        """The hyperparameters of one parameter, with its step number and its scheduled rate."""
        parameter, hyper = self._spec.parameters[index], self._hyper
        numbers = {x: hyper[x][parameter.group] for x in self._spec.groups[parameter.group].hyper}
        numbers |= {
            "lr": self._state["lr"][parameter.group],
            "step": self._state[Count.STEPS][index],
        }
        limits = np.finfo(parameter.arithmetic_type(self._rules[index]))
        numbers["machine_epsilon"] = float(limits.eps)
        return numbers | ({"loss": hyper["loss"]} if "loss" in hyper else {})


def _in_pieces(
    rule: Rule,
    pieces: list[Parameter],
    p: Array,
    g: Array,
    states: dict[str, Array],
    numbers: dict[str, Any],
) -> Array:
    """Run the reference on each matrix of a split tensor. It replaces each of `states`."""

    def cut(x: Array, slot: str) -> list[Array]:
        shapes = [piece.shape_of(slot) for piece in pieces]
        parts = np.split(x.ravel(), np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    optimizer, results = optimizers.of_rule(rule), []
    parts = {x.removeprefix(CUSTOM_SLOT): x for x in pieces[0].moments(rule)}
    cut_states = {word: cut(states[word], slot) for word, slot in parts.items()}
    for number, own in enumerate(zip(pieces, cut(p, "param"), cut(g, "param"), strict=True)):
        piece, own_p, own_g = own
        slots = {word: x[number] for word, x in cut_states.items()}
        own_rule = optimizer.rule_for(rule, piece)
        results.append((optimizer.reference(own_rule, own_p, own_g, slots, numbers), slots))
    for word in parts:
        states[word] = np.concatenate([np.ravel(slots[word]) for _, slots in results])
    return np.concatenate([new for new, _ in results])
