"""The tolerances that `verify` holds results to."""

from optgraph.base.dtypes import LIMITS

# The error of a tensor, relative to its largest value. It allows for the rounding of a few dozen
# operations, or for one unit in the last place of 16 bits. Other types must match exactly.
TOLERANCES = {"float64": 1e-12, "float32": 4e-6, "float16": 2**-10, "bfloat16": 2**-7}
# The factor on the first two of those for a tensor whose step multiplies matrices. Muon's five
# iterations make what is small in a matrix 485 times larger, and its rounding with it: on a
# gradient of rank 1, a plain float32 loop in PyTorch is off by 2.6e-4. It serves too for a state
# that is a sum of a tensor, whose terms may cancel.
PRODUCT_FACTOR = 128
# The error of an update with 16-bit products, relative to its norm. Muon's is off by up to 3% on
# random gradients, and a wrong factor or layout by far more than this.
NARROW_PRODUCTS = 0.1
# The share of a 16-bit tensor's elements whose last place may differ. Float32's errors move about
# one in a thousand across a boundary, and other random bits one in three.
MOST_ROUNDED_APART = 1 / 16
# The share of an 8-bit tensor's blocks that may differ at all. Float32's errors reach about one
# in ten thousand.
MOST_BLOCKS_APART = 1 / 64
# The share of a tensor's elements whose cautious decay may differ. Float32's errors change the sign
# of about one update in a hundred thousand, and a wrong mask one in two.
MOST_MASKED_APART = 1 / 1024


def tolerance(dtype: str, is_magnified: bool) -> float:
    """The relative error that a tensor of this dtype may have.

    `is_magnified` says that it comes from a matrix product or a sum, which magnify rounding.
    """
    if is_magnified and dtype in ("float32", "float64"):
        return TOLERANCES[dtype] * PRODUCT_FACTOR
    return TOLERANCES.get(dtype, 0)


def rounding_error(dtype: str) -> tuple[float, float]:
    """Bounds on the relative and the absolute error of one operation.

    They are twice IEEE's, since functions such as `pow` are not rounded exactly.
    """
    return float(LIMITS[dtype].eps), float(LIMITS[dtype].smallest_subnormal)
