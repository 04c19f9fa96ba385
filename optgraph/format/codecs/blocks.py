"""What the codecs with a scale for each block share, in NumPy.

A number's *level* is its bits without the sign, in a format that has float32's exponent and some
`digits` after the point. A block's scale holds two levels: its highest, and the next below that.
"""

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.spec import BLOCK

# A scale is top * TOP + second.
TOP = 1 << 16
_NAN = 0x7FC0


def infinite_level(digits: int) -> int:
    """The level of infinity. The levels above it are NaNs."""
    return 255 << digits


def magnitudes(x: Array) -> Array:
    """The bits of a bfloat16 without its sign, and the same ones for every NaN."""
    return np.where(np.isnan(x), np.int16(_NAN), x.view(np.int16) & 0x7FFF)


def top_and_second(rows: Array, digits: int) -> tuple[Array, Array]:
    """Each block's highest level and its highest finite one below that, as two columns.

    `rows` has a row of levels for each block.
    """
    top = rows.max(1, keepdims=True)
    return top, (rows * (rows < np.minimum(top, infinite_level(digits)))).max(1, keepdims=True)


def joined(top: Array, second: Array) -> Array:
    """The scales that hold these two levels."""
    scales: Array = (top.astype(np.int32) * TOP + second).ravel()
    return scales


def parted(scales: Array) -> tuple[Array, Array]:
    """The two levels that each scale holds, as two columns."""
    top, second = (x.astype(np.int16)[:, None] for x in np.divmod(scales, TOP))
    return top, second


def in_blocks(x: Array) -> Array:
    """The elements as int16, in a row for each block, with zeros after the last."""
    return np.pad(x.astype(np.int16).ravel(), (0, -x.size % BLOCK)).reshape(-1, BLOCK)


def as_elements(rows: Array, like: Array) -> Array:
    """Undo `in_blocks`, for an array with the shape of `like`."""
    return rows.ravel()[: like.size].reshape(like.shape)
