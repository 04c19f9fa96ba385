"""The states and sums of rules that are one number for a tensor, or for all tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from optgraph import optimizers
from optgraph.base.errors import OptgraphError
from optgraph.compiler.codecs import in_symbols
from optgraph.compiler.graph.builder import Builder
from optgraph.compiler.graph.listings import Listing, members_of_split_rules
from optgraph.compiler.graph.rule_call import SplitRule, argument_name, extents_of
from optgraph.compiler.rules.clip import scale_gradient
from optgraph.format import codecs
from optgraph.format.contract import Role, key_of, tensor_name
from optgraph.format.spec import Parameter, Rule, Spec
from optgraph.language.symbolic import Symbol, as_vector, concat, gather, total, unstack, where


class _Stored(NamedTuple):
    """How one value of a tensor is stored, and what the rule calls it."""

    codec: codecs.Codec
    # The arguments that the codec decodes it from.
    parts: tuple[str, ...]
    # The rule's argument for it, or one for each row of a memory buffer.
    words: tuple[str, ...]
    is_buffer: bool


def rule_sum(
    split: SplitRule, name: str, dtype: str, values: tuple[_Stored, ...], **given: Symbol
) -> dict[str, Symbol]:
    """One sum of a rule, from a tensor's stored values and the vectors of all tensors' scalars."""
    row, grad = given.pop("row"), given.pop("grad")
    own = {key: gather(x, row) for key, x in given.items() if not x.is_tensor}
    own |= scale_gradient(dtype, grad=grad, factor=own.pop("factor"), limit=own.pop("limit", None))
    for codec, parts, words, is_buffer in values:
        rows = [unstack(given[x], len(words)) if is_buffer else [given[x]] for x in parts]
        for word, *stored in zip(words, *rows, strict=True):
            own[word] = in_symbols(codec).decode(*stored).astype(dtype)
    return {"sum": as_vector(split.sum(name, own))}


class ScalarStates:
    """Adds the nodes that advance the rules' scalar states, for all tensors at once.

    It works on vectors with an entry for each tensor, and each rule changes only its own tensors'
    entries.
    """

    def __init__(
        self,
        spec: Spec,
        builder: Builder,
        inputs: Mapping[str, Symbol],
        hyper: Mapping[str, Symbol],
        *,
        active: Symbol,
        t: Symbol,
        factor: Symbol,
    ) -> None:
        self._spec, self._builder, self._inputs, self._hyper = spec, builder, inputs, hyper
        self._active, self._t, self._factor = active, t, factor
        self._splits: dict[object, SplitRule] = {}
        self._vectors: dict[Rule, dict[str, Symbol]] = {}
        #: The next value of each state, by its name in the graph.
        self.outputs: dict[str, Symbol] = {}

        members = members_of_split_rules(spec)
        joined = [rule.kind for rule in members if rule.overall or rule.sums_all]
        for kind in joined:
            if joined.count(kind) > 1:
                raise OptgraphError(
                    f"{kind} sums over all its tensors, "
                    "so its groups may differ only in their numbers"
                )
        for rule, indices in members.items():
            keys = [{*spec.groups[spec.parameters[index].group].hyper} for index in indices]
            if some := sorted(set.union(*keys) - set.intersection(*keys)):
                raise OptgraphError(f"give {some[0]} to all of {rule.kind}'s groups, or to none")
        # Only a sample of the parameters may have inputs.
        self._sample = {
            n: p for n, p in enumerate(spec.parameters) if Role.PARAM.of(p.name) in inputs
        }
        self._storages = codecs.storages(replace(spec, parameters=tuple(self._sample.values())))
        for rule, indices in members.items():
            self._advance(rule, indices)

    def split(self, rule: Rule, parameter: Parameter) -> SplitRule:
        """The rule in its three parts, traced once for each dtype and set of extents."""
        dtype, extents = parameter.arithmetic_type(rule), extents_of(rule, parameter)
        rule = optimizers.of_rule(rule).rule_for(rule, parameter)
        key = (rule, dtype, *extents.items())
        if key not in self._splits:
            slots = (part for slot in parameter.moments(rule) for part in parameter.parts(slot))
            tensors = {
                word: replace(self._t, dtype=dtype, is_tensor=True, extent=extents.get(word))
                for word in ("p", "g", *(argument_name(rule, slot) for slot in slots))
            }
            scalars = [*self._numbers(rule, parameter), *rule.scalars, *rule.overall]
            words = ["t", *(argument_name(rule, word) for word in scalars)]
            self._splits[key] = SplitRule(rule, tensors | dict.fromkeys(words, self._t))
        return self._splits[key]

    def arguments(self, rule: Rule, row: Symbol) -> dict[str, Symbol]:
        """The old scalar states and the sums of the tensor in this row, for its update."""
        return {word: gather(vector, row) for word, vector in self._vectors[rule].items()}

    def _numbers(self, rule: Rule, parameter: Parameter) -> list[str]:
        keys = list(self._spec.groups[parameter.group].hyper)
        return [*keys, "loss"] if rule.reads_loss else keys

    def _advance(self, rule: Rule, indices: list[int]) -> None:
        """Add the sums and the next scalar states of one rule, whose tensors have these indices."""
        first, t, listing = self._spec.parameters[indices[0]], self._t, self._builder.listing
        ones, places = listing(Listing.ONES), listing(Listing.GROUPS)
        given = {"t": t}
        for key in self._numbers(rule, first):
            number = self._hyper[key]
            given[argument_name(rule, key)] = (
                number * ones if key == "loss" else gather(number, places)
            )
        own = {argument_name(rule, x): self._inputs[Role.SCALAR.of(x)] for x in rule.scalars}
        own |= {
            argument_name(rule, x): self._inputs[Role.OVERALL.of(x)] * ones for x in rule.overall
        }

        split = self.split(rule, first)
        clip = {"factor": self._factor * ones} if split.sums else {}
        if clip and "clip_value" in self._hyper:
            clip["limit"] = self._hyper["clip_value"] * ones
        measured = given | own | clip
        for name in split.sums:
            sums = concat(
                [
                    self._sum(rule, index, name, measured)
                    for index in indices
                    if index in self._sample
                ]
            )
            own[name] = gather(sums, listing(Listing.PLACES, rule))
        is_own = self._active & listing(Listing.IS_MEMBER, rule)
        for name, term in split.terms(given | own).items():
            own[name] = total(where(is_own, term, 0)) * ones
        self._vectors[rule], new = own, split.states(given | own)

        for word in rule.scalars:
            name = Role.SCALAR.of(word)
            old = self.outputs.get(name, self._inputs[name])
            self.outputs[name] = where(is_own, new[argument_name(rule, word)], old)
        for word in rule.overall:
            name = Role.OVERALL.of(word)
            if name in self.outputs:
                raise OptgraphError(f"two rules have the overall state {word!r}; rename your own")
            value = gather(
                new[argument_name(rule, word)] * ones, listing(Listing.FIRST_MEMBER, rule)
            )
            self.outputs[name] = where(total(is_own) > 0, value, self._inputs[name])

    def _sum(self, rule: Rule, index: int, name: str, vectors: Mapping[str, Symbol]) -> Symbol:
        """Add the call that computes the sum `name` of one tensor."""
        parameter, values, tensors = self._spec.parameters[index], [], dict[str, Symbol]()
        for slot in ("param", *parameter.moments(rule)):
            codec, names = self._storages[tensor_name(slot, parameter.name)]
            parts = tuple(f"{key_of(x)}.stored" for x in names)
            words = (
                ["p"]
                if slot == "param"
                else [argument_name(rule, x) for x in parameter.parts(slot)]
            )
            values.append(_Stored(codec, parts, tuple(words), slot in parameter.rows))
            tensors |= zip(parts, [self._inputs[x] for x in names], strict=True)
        tensors["grad"] = self._inputs[Role.GRAD.of(parameter.name)]
        switches = self.split(rule, parameter), name, parameter.arithmetic_type(rule), tuple(values)
        row = self._t.constant(index, "int64")
        return self._builder.call(rule_sum, *switches, **tensors, **vectors, row=row)["sum"]
