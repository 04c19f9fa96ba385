"""The C runtime as Python sees it. locator.c and the files python*.c define it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from optgraph.base.dtypes import Array

# protocol.h explains these.
SCATTERED: int
NO_PLACE: int
REFUSED_PART_WAY: int
REFUSED_NOT_BEGUN: int
REFUSED_EVAL_MODE: int
REFUSED_STEPPED_TWICE: int
REFUSED_NO_LOSS: int
REFUSED_GROUPS_DIFFER: int
REFUSED_OUT_OF_RANGE: int
REFUSED_OUT_OF_ORDER: int

def run(tasks: int, count: int, threads: int, parallel: int = 0, team: int = 0, /) -> None:
    """Run the tasks at this address, without the GIL. `parallel` is a host's GOMP_parallel."""

def group_rows(
    listed: int, rows: int, positions: int, indices: int, count: int, bounds: int, order: int, /
) -> int:
    """As in rows.h, with addresses for the arrays. Returns how many rows are then listed."""

def cpu_feature(index: int, /) -> str | None:
    """LLVM's name of one of this CPU's extensions, or None after the last of them."""

def cpu_name() -> str: ...
def cpu_quota(process: bytes, /) -> int:
    """A container's quota in cores, or 0. `process` is a folder such as /proc/self."""

class Protocol:
    """The books and decisions of a step, as in protocol.h. A method returns 0 or a refusal."""

    fuses_addends: bool
    is_evaluating: bool
    micro_batches: int
    culprit: int
    has_early_scalars: bool
    has_additions: bool
    has_addends: bool
    has_scalars: bool
    is_last: bool

    def __init__(
        self,
        tensors: int,
        gradients: int,
        agreement_count: int,
        has_reductions: bool,
        /,
        **arrays: Array | None,
    ) -> None:
        """`arrays` has one for each pointer of the structs `Protocol` and `Work`, by its name."""

    def accumulate(self, gradients: Array, /) -> int: ...
    def begin(self, loss_scale: float, lr_factor: float, loss: float | None, /) -> int: ...
    def apply(self, gradients: Array, /) -> int: ...
    def finish(self, gradients: Array, /) -> int: ...
    def commit(self) -> None: ...
    def whole_step(
        self, gradients: Array | None, loss_scale: float, lr_factor: float, loss: float | None, /
    ) -> int:
        """Begin, finish and commit in one call, so that no interrupt leaves the step open."""

    def change_settings(self, settings: bytes, orders: bytes, changes: bytes, /) -> int:
        """Each argument holds an array of the struct of its name. A place is an address."""

class Locator:
    """Finds the addresses of arrays that are exactly as expected."""

    def __init__(
        self,
        # A key, a dtype, its DLPack code and size, the DLPack device, the bytes spanned, and int64
        # (size, stride)s.
        expected: tuple[tuple[object, object, int, int, tuple[int, int], int, bytes], ...],
        numpy_type: type,
        forbidden: Array,
        addresses: Array,
        /,
    ) -> None: ...
    def locate(
        self,
        arrays: dict[Any, Any] | list[Any],
        torch: tuple[object, ...],
        ask_python: Callable[[int, Any], int],
        /,
    ) -> tuple[int, int]:
        """Fills in `addresses`. Counts torch's tensors that it found, and all found or None."""

class Watch:
    """Notices any change in nested dicts, lists and tuples of plain values and tensors."""

    # It may be set to False.
    is_confirmed: bool

    def __init__(self, torch: tuple[object, ...], defaultdict: type, /, *keys: str) -> None:
        """The `keys` are at most two, and concern the dicts that the root holds.

        Of a list under the first it watches only the length. A float under the second may change.
        """

    def note(self, root: object, /) -> None:
        """Remember `root` as it is now, in the place of what was confirmed."""

    def confirm(self, root: object, /) -> None:
        """Accept what was noted, unless `root` differs from it."""

class Replay:
    """Takes an optimizer's step again. Each `bytes` holds int64s, unless it says otherwise."""

    def __init__(
        self,
        torch: tuple[object, ...],
        names: tuple[str, str, str, str],
        # Whether a tensor is lazily negated, and what tells autograd of written tensors.
        functions: tuple[Callable[[Any], bool], Callable[[list[Any]], None]],
        # That of the groups, and that of the tensors.
        watches: tuple[Watch, Watch],
        # Those of the trained members, and of the idle ones.
        places: tuple[bytes, bytes],
        protocol: Protocol,
        gradients: Locator,
        cells: tuple[bytes, ...],
        # The locator of the step's tensors, the address of their addresses, the places of each
        # weight and its state among them, and where each weight's places start.
        tensors: tuple[Locator, int, bytes, bytes],
        # For each tensor that steps by rows, what sums a gradient and gives that sum's address.
        row_summers: tuple[Callable[[Any], int] | None, ...],
        # An array of `Rate`.
        rates: bytes,
        applied_address: int,
        lr_factor: float,
        /,
    ) -> None: ...
    def step(
        self,
        groups: object,
        are_groups_checked: bool,
        buffers: Iterable[object],
        states: object,
        shared: object,
        launch: tuple[int, ...],
        /,
    ) -> bool | None:
        """True if it has stepped, None if the groups have changed, and False for any other cause.

        `launch` has the arguments of `run`.
        """

    def apply(self, tensors: list[Any], bucket: dict[int, Any], launch: tuple[int, ...], /) -> bool:
        """Step some tensors of an open step. `bucket` has their gradients, by their places."""

class Collector:
    """A parameter's hook. It calls `in_python`, unless it is armed and the gradient is ordinary."""

    # How many elements the bucket has.
    elements: int

    def __init__(
        self,
        torch: tuple[object, ...],
        names: tuple[str, ...],
        private: tuple[Callable[[], int], Callable[[int], int], str],
        in_python: Callable[[Any], None],
        # Called when the bucket has reached its limit.
        on_full: Callable[[], None],
        /,
    ) -> None: ...
    def __call__(self, parameter: Any, /) -> None: ...
    def arm(
        self,
        backward_id: int,
        limit: int,
        # The indices by `id`, the placeholders, the `id`s that wait, those taken, and the bucket.
        books: tuple[dict[int, int], dict[int, Any], set[int], set[int], dict[int, Any]],
        lock: object,
        tensors: list[Any],
        # What steps a bucket, and the launches by a bucket's keys.
        replay: tuple[Replay | None, Mapping[tuple[int, ...], tuple[int, ...]]],
        # The guarded weights with their classes, and the guarding class for each plain one.
        guards: tuple[list[Any], Mapping[type, type]],
        # Keeps the memory of the launches alive.
        owner: object,
        /,
    ) -> None: ...
    def disarm(self) -> None: ...
