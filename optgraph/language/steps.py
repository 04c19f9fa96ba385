"""The steps that several rules share. Each is a plain function of symbols.

A weight may be infinite, as a mask in a trained bias is. Written as p - k p, a decay would make
inf - inf of such a weight, and with k = 0 also 0 inf. The decays here leave it as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from optgraph.language.sums import count, mean, norm
from optgraph.language.symbolic import (
    Operand,
    Symbol,
    Tracing,
    clamp,
    equal,
    is_finite,
    sqrt,
    where,
)

# In more iterations on one Gram matrix, float32 would lose its small eigenvalues.
_MOST_ON_ONE_GRAM = 3

Triple: TypeAlias = Sequence[Operand]
USUAL_STEPS, USUAL_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
# Any further iterations take a table's last triple.
NAMED_TABLES: dict[str, Sequence[Triple]] = {
    # Amsel et al., 2025, with their safety factor of 1.01.
    "polar_express": (
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ),
}


def moving_average(average: Symbol, x: Symbol, beta: Operand) -> Symbol:
    """The next moving average of `x`: beta average + (1 - beta) x."""
    return beta * average + (1 - beta) * x


def moving_square(average: Symbol, x: Symbol, beta: Operand) -> Symbol:
    """The next moving average of the square of `x`: beta average + (1 - beta) x^2."""
    return beta * average + (1 - beta) * x * x


def debiased(average: Symbol, beta: Operand, step: Symbol) -> Symbol:
    """A moving average that started from 0, corrected for that: average / (1 - beta^step)."""
    return 1 / (1 - beta**step) * average


def scale_by_adam(
    m: Symbol,
    v: Symbol,
    step: Symbol,
    betas: Sequence[Operand],
    eps: Operand,
    eps_root: Operand | None = None,
) -> Symbol:
    """Adam's direction: m / (sqrt(v + eps_root) + eps), with both moments debiased."""
    variance = debiased(v, betas[1], step)
    if eps_root is not None:
        variance = variance + eps_root
    return debiased(m, betas[0], step) / (sqrt(variance) + eps)


def if_finite(param: Symbol, term: Symbol) -> Symbol:
    """The term where the weight is finite, and 0 elsewhere."""
    return where(is_finite(param), term, 0)


def finite_part(param: Symbol) -> Symbol:
    """The weight, with 0 for an infinite one."""
    return if_finite(param, param)


def decoupled_decay(param: Symbol, weight_decay: Operand) -> Symbol:
    """The term weight_decay param, to add to an update. It is 0 for an infinite weight."""
    return weight_decay * finite_part(param)


def with_l2_decay(grad: Symbol, param: Symbol, weight_decay: Operand) -> Symbol:
    """The gradient with an L2 decay: grad + weight_decay param. A decay of 0 ignores `param`."""
    if not isinstance(weight_decay, Symbol):
        weight_decay = grad.constant(weight_decay, "float64")
    return where(equal(weight_decay, 0), grad, grad + weight_decay * param)


def cautious(update: Symbol, grad: Symbol, least_share: Operand = 1e-3) -> Symbol:
    """The update where it agrees with the gradient in sign, and 0 elsewhere (Liang et al., 2024).

    It is divided by the share of the elements that agree, but by no less than `least_share`.
    """
    agrees = ((update > 0) & (grad > 0)) | ((update < 0) & (grad < 0))
    return where(agrees, update, 0) / clamp(mean(agrees), low=least_share)


def cautious_decay(decay: Symbol, param: Symbol, direction: Symbol) -> Symbol:
    """The decay where the weight and the update's direction have one sign, and 0 elsewhere."""
    return where(equal(param >= 0, direction >= 0), decay, 0)


def rms(x: Symbol, *, like: Symbol | None = None) -> Symbol:
    """The root of the mean square of a whole tensor. `like` is as for `mean`."""
    return norm(x) / sqrt(count(x if like is None else like))


def factored_moments(
    rows: Symbol, columns: Symbol, square: Symbol, weight: Operand
) -> tuple[Symbol, Symbol]:
    """The next moving averages of the means of `square` along each row and down each column.

    `weight` is that of the new means, which is 1 - beta.
    """
    return (
        (1 - weight) * rows + weight * mean(square, axis=1),
        (1 - weight) * columns + weight * mean(square, axis=0),
    )


def factored_scale(rows: Symbol, columns: Symbol, least_mean: Operand | None = None) -> Symbol:
    """1 / sqrt(v), where v = rows columns / mean(rows) is Adafactor's estimate of the variance.

    Each root is taken alone, or float32 could overflow. `least_mean` bounds mean(rows) from below.
    """
    return sqrt(clamp(mean(rows, axis=0), low=least_mean)) / sqrt(rows) * (1 / sqrt(columns))


def orthogonalize(
    x: Symbol,
    steps: int | None = None,
    coefficients: Triple | Sequence[Triple] | str = USUAL_COEFFICIENTS,
    eps: Operand = 1e-7,
) -> Symbol:
    """A matrix with its singular values brought near 1, by Muon's Newton-Schulz iteration.

    Args:
        x: A matrix, tall or wide.
        steps: The number of iterations, as a Python int. By default 5, or the length of a list.
        coefficients: The a, b and c of X = a X + (b A + c A^2) X, where A = X X^T. It may also be
            a list with such a triple for each iteration, or "polar_express".
        eps: The least number by which `x` is divided first, in the place of its norm.
    """
    x = x / clamp(norm(x, axis=(0, 1)), low=eps)
    triples = _for_each_iteration(coefficients, steps)
    # The shortest run comes first.
    for end in reversed(range(len(triples), 0, -_MOST_ON_ONE_GRAM)):
        x = _newton_schulz(x, triples[max(end - _MOST_ON_ONE_GRAM, 0) : end])
    return x


def is_table(coefficients: object) -> bool:
    """Whether Newton-Schulz coefficients are a table's name or its triples, and not one triple."""
    if isinstance(coefficients, str) or not isinstance(coefficients, Sequence):
        return isinstance(coefficients, str) or getattr(coefficients, "ndim", 0) > 1
    return any(isinstance(x, Sequence) and not isinstance(x, str) for x in coefficients)


def _for_each_iteration(coefficients: Any, steps: int | None) -> list[Triple]:
    if isinstance(coefficients, str):
        if coefficients not in NAMED_TABLES:
            known = ", ".join(NAMED_TABLES)
            raise ValueError(f"there are no coefficients {coefficients!r}; there is {known}")
        table = NAMED_TABLES[coefficients]
    elif is_table(coefficients):
        if steps not in (None, len(coefficients)):
            raise ValueError(f"{steps} steps need as many triples, not {len(coefficients)}")
        return list(coefficients)
    else:
        table = (coefficients,)
    count = USUAL_STEPS if steps is None else steps
    return [table[min(number, len(table) - 1)] for number in range(count)]


def _newton_schulz(x: Symbol, triples: Sequence[Triple]) -> Symbol:
    """Some Newton-Schulz iterations on `x`, with only two products that involve `x` itself.

    Each iteration multiplies X by a + W, where W is a polynomial in its Gram matrix, so it is
    enough to follow that smaller matrix. All the iterations together multiply X by s + Q.
    """
    is_tall = Tracing.of(x).sees_as_tall(x)
    gram = x.T @ x if is_tall else x @ x.T
    a, b, c = triples[0]
    s = a
    q = w = b * gram + c * (gram @ gram)
    for triple in triples[1:]:
        half = a * gram + w @ gram
        gram = a * half + w @ half
        a, b, c = triple
        w = b * gram + c * (gram @ gram)
        s, q = a * s, a * q + s * w + w @ q
    return s * x + (x @ q if is_tall else q @ x)
