"""Build an average of any width from snapshots, after training (Karras et al., EDM2).

A power average of length t weighs the step at time x by p(x) = (gamma + 1) x^gamma / t^(gamma + 1).
The wanted profile is fitted by least squares as a sum of those that the snapshots hold. An average
is linear in its profile, so the same sum of their tensors is the wanted average.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.system import system
from optgraph.format.averages import power_exponent
from optgraph.format.contract import Role, tensor_name
from optgraph.format.lineage import leads_to
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays.recoding import spans
from optgraph.runtime.averages.ema_files import write_model
from optgraph.runtime.records.info import Profile
from optgraph.runtime.records.record import FileRecord, open_record, require_kind

# The files that a process needs besides the snapshots.
_SPARE_FILES = 64


class Fit(NamedTuple):
    """A profile as a sum of others."""

    # One for each of those. They add up to 1, so that a weight which never moved keeps its value.
    shares: Array
    # The norm of what the sum misses of the profile, over that profile's own norm.
    error: float


def fit(held: Sequence[Profile], wanted: Profile) -> Fit:
    """The sum of the `held` profiles that is nearest to the `wanted` one."""
    products, goal = _inner_products(held, held), _inner_products(held, [wanted])[:, 0]
    shares = np.linalg.lstsq(products, goal, rcond=None)[0]
    shares /= shares.sum()
    whole = _inner_products([wanted], [wanted]).item()
    missed = whole - 2 * shares @ goal + shares @ products @ shares
    return Fit(shares, float(np.sqrt(max(missed, 0) / whole)))


def _inner_products(rows: Sequence[Profile], columns: Sequence[Profile]) -> Array:
    """The integral over time of the product of each two profiles."""
    t_a, gamma_a = np.array([(x.length, x.gamma) for x in rows]).T[:, :, None]
    t_b, gamma_b = np.array([(x.length, x.gamma) for x in columns]).T[:, None, :]
    shorter, longer = np.minimum(t_a, t_b), np.maximum(t_a, t_b)
    overlap = (shorter / longer) ** np.where(t_a < t_b, gamma_b, gamma_a)
    products: Array = (gamma_a + 1) * (gamma_b + 1) * overlap / ((gamma_a + gamma_b + 1) * longer)
    return products


class _Held(NamedTuple):
    """One average in one snapshot."""

    record: FileRecord
    profile: Profile

    def key(self, name: str) -> str:
        """The record's name for a tensor. While a tensor is frozen, it is its own average."""
        averaged = tensor_name(self.profile.slot, name)
        return averaged if averaged in self.record.tensors else Role.PARAM.of(name)

    def read(self, name: str, start: int, stop: int) -> Array:
        return self.record.elements_of(self.key(name))(start, stop)


class Rebuilding:
    """The average of one width, at the time of the last of some open snapshots."""

    def __init__(self, records: Sequence[FileRecord], sigma_rel: float) -> None:
        self._records = records
        held = [_Held(record, profile) for record in records for profile in _profiles_in(record)]
        self._held = sorted(held, key=lambda x: (x.profile.length, x.profile.gamma))
        self._last = last = self._held[-1]
        self._tensors = [self._tensor_in(last, name) for name in last.record.info.tensors]
        self._check_one_run()
        #: How many steps the run had taken by then.
        self.steps = last.profile.start + last.profile.length
        wanted = Profile("", power_exponent(sigma_rel), last.profile.start, last.profile.length)
        self.fit = fit([x.profile for x in self._held], wanted)

    @property
    def work(self) -> int:
        """What the calls of `advance` in `write` add up to."""
        return 2 * len(self._held) * sum(tensor.size for tensor in self._tensors)

    def require_one_lineage(self) -> None:
        """Refuse the snapshots of another run, which may well have the same model and settings."""
        last = self._last.record
        if others := [
            x.label for x in self._records if not leads_to(x.info.lineage, last.info.lineage)
        ]:
            raise OptgraphError(
                f"{last.label} is from another run than {listing(others)}; give only one run's "
                "snapshots. If it is one run that was resumed from a converted checkpoint or from "
                "a part of one, say --same-run"
            )

    def write(self, path: Path, dtype: object, advance: Callable[[int], object]) -> None:
        """Check the snapshots and write the model in pieces. `advance` hears of the progress."""
        sizes = {tensor.name: tensor.size for tensor in self._tensors}
        for record in self._records:
            record.verify()
            advance(len(record.info.profiles) * sum(sizes.values()))

        def pieces_of(name: str) -> Iterator[Array]:
            for start, stop in spans(sizes[name]):
                yield self._combined(name, start, stop)
                advance(len(self._held) * (stop - start))

        write_model(path, self._tensors, pieces_of, dtype)

    def _combined(self, name: str, start: int, stop: int) -> Array:
        last = self._last.read(name, start, stop)
        if self._last.key(name) == Role.PARAM.of(name):
            return last
        # Summing the differences from one average keeps an element that never moved exact.
        base = last.astype(np.float64)
        total = np.zeros_like(base)
        with np.errstate(invalid="ignore"):
            for held, share in zip(self._held, self.fit.shares, strict=True):
                total += share * (held.read(name, start, stop).astype(np.float64) - base)
        return np.where(np.isfinite(base), base + total, base)

    @staticmethod
    def _tensor_in(held: _Held, name: str) -> Tensor:
        """A tensor of the model. An average in 16 bits is rebuilt in 32."""
        key = held.key(name)
        if key not in held.record.tensors:
            raise OptgraphError(f"{held.record.label}: is of another model: it lacks {name!r}")
        stored = held.record.tensors[key]
        is_averaged = key != Role.PARAM.of(name)
        return Tensor(
            name,
            stored.shape,
            dtypes.arithmetic_type(stored.dtype) if is_averaged else stored.dtype,
        )

    def _check_one_run(self) -> None:
        """Refuse snapshots that cannot all be from one run with fixed settings."""
        last, gammas = self._last, dict[str, float]()
        for held in self._held:
            label, profile = held.record.label, held.profile
            shapes = {x.name: self._tensor_in(held, x.name).shape for x in self._tensors}
            if unlike := [x.name for x in self._tensors if x.shape != shapes[x.name]]:
                raise OptgraphError(
                    f"{label}: is of another model: {listing(unlike)} differ in shape"
                )
            if profile.start != last.profile.start:
                raise OptgraphError(
                    f"{label}: an average began at step {profile.start}, and one in "
                    f"{last.record.label} at {last.profile.start}; all need one update_after_step"
                )
            if gammas.setdefault(profile.slot, profile.gamma) != profile.gamma:
                raise OptgraphError(
                    f"{label}: its averages have other widths than those of an earlier snapshot, "
                    "so it is from another run, or their settings were changed"
                )
        for first, second in itertools.pairwise(self._held):
            if first.profile == second.profile:
                raise OptgraphError(
                    f"{first.record.label} and {second.record.label} hold the same step; give one"
                )


def _profiles_in(record: FileRecord) -> tuple[Profile, ...]:
    require_kind(record, "snapshot")
    profiles = record.info.profiles
    if not profiles or not all(x.length > 0 and 0 <= x.gamma < np.inf for x in profiles):
        raise OptgraphError(f"{record.label}: damaged: it does not describe its averages")
    return profiles


@contextlib.contextmanager
def rebuilding(paths: Sequence[Path], sigma_rel: float) -> Iterator[Rebuilding]:
    """Open the snapshots. A long run has more than a process may open by default."""
    system.allow_open_files(len(paths) + _SPARE_FILES)
    with contextlib.ExitStack() as stack:
        yield Rebuilding([stack.enter_context(open_record(path)) for path in paths], sigma_rel)
