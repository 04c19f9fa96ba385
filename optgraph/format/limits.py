"""The sizes past which a manifest is refused."""

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_TENSORS = 100_000
MAX_ELEMENTS = 1 << 40
MAX_RANK = 32
MAX_ROWS = 64
MAX_MILESTONES = 100
MAX_AVERAGES = 4
MAX_SPIKE_WINDOW = 4096
MAX_NAME_LENGTH = 1024
# Values after aliases are expanded: room for the most tensors, each written out at length.
MAX_VALUES = 40 * MAX_TENSORS

TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
TOO_MANY_TENSORS = f"more tensors than the limit of {MAX_TENSORS:,}"
TOO_MANY_VALUES = f"more values than the limit of {MAX_VALUES:,}, with all that aliases expand to"
