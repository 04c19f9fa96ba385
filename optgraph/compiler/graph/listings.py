"""The small arrays by which a step graph knows its tensors, such as the group of each.

They are all that the graph's scalar work takes from the list of tensors. `step.onnx` has them as
constants. A sample graph has them as inputs, so that its kernels serve any number of tensors.
"""

import enum

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.compiler.ir.rounding import number_of
from optgraph.format.spec import Rule, Spec


class Listing(enum.Enum):
    """What such an array holds."""

    # For each parameter: its group, the seed of its stochastic rounding, and the number 1.
    GROUPS = "groups"
    SEEDS = "seeds"
    ONES = "ones"
    # For each running state, whether it is a cumulative average.
    IS_CUMULATIVE = "is_cumulative"
    # The numbers from 0, one for each value in the window of `skip_spikes`.
    WINDOW_PLACES = "window_places"
    # The rest are about one rule with scalar states or sums. For each parameter: whether it has
    # that rule, and then its place among those that do. Last, the index of the first that does.
    IS_MEMBER = "is_member"
    PLACES = "places"
    FIRST_MEMBER = "first_member"


_OF_A_RULE = (Listing.IS_MEMBER, Listing.PLACES, Listing.FIRST_MEMBER)


def members_of_split_rules(spec: Spec) -> dict[Rule, list[int]]:
    """The indices of the parameters of each rule that is split, in the order of their first."""
    members: dict[Rule, list[int]] = {}
    # Rules are slow to compare, so each group's is looked up once.
    by_group = {
        index: members.setdefault(rule, [])
        for index in dict.fromkeys(p.group for p in spec.parameters)
        if (rule := spec.groups[index].rule) and rule.is_split
    }
    for index, parameter in enumerate(spec.parameters):
        if parameter.group in by_group:
            by_group[parameter.group].append(index)
    return members


class Listings:
    """The listings of one manifest, and their names as inputs of a sample graph."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._members = spec, members_of_split_rules(spec)

    def name(self, listing: Listing, rule: Rule | None = None) -> str:
        """The name of an input. A rule goes by its place among those that are split."""
        if rule is None:
            return f"listing/{listing.value}"
        return f"listing/{listing.value}_{list(self._members).index(rule)}"

    def array(self, listing: Listing, rule: Rule | None = None) -> Array:
        parameters = self._spec.parameters
        members = self._members[rule] if rule else []
        match listing:
            case Listing.GROUPS:
                return np.array([p.group for p in parameters], np.int64)
            case Listing.SEEDS:
                return np.array([number_of(p.name) for p in parameters], np.int64)
            case Listing.ONES:
                return np.ones(len(parameters))
            case Listing.IS_CUMULATIVE:
                return np.array([x.momentum is None for x in self._spec.running], np.bool_)
            case Listing.WINDOW_PLACES:
                return np.arange(self._spec.spike_window, dtype=np.int64)
            case Listing.IS_MEMBER:
                return np.isin(np.arange(len(parameters)), members)
            case Listing.PLACES:
                places = np.zeros(len(parameters), np.int64)
                places[members] = np.arange(len(members))
                return places
            case Listing.FIRST_MEMBER:
                return np.array(members[0], np.int64)

    def by_name(self) -> dict[str, Array]:
        """All the arrays that a sample graph may have as inputs."""
        return {
            self.name(listing, rule): self.array(listing, rule)
            for listing in Listing
            for rule in (self._members if listing in _OF_A_RULE else [None])
        }
