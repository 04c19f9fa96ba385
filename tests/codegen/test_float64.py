"""The kernels' own float64 functions, against mpmath and against C's special cases."""

import itertools

import mpmath
import numpy as np
import pytest

from tests.rules.test_custom import KERNELS, from_text
from tests.support import one_tensor

EXACT = {"Exp": mpmath.exp, "Log": mpmath.log, "Sin": mpmath.sin, "Tanh": mpmath.tanh}
EXACT["Pow"] = mpmath.power
EDGES = [0, 0.5, 1, 2, 3, 5e-324, 1e-310, 709.7, 745.1, 2.0**53 + 2, 1.7e308, np.inf, np.nan]


def computed(operator, x, y, backend):
    operands = "param, grad" if operator == "Pow" else "param"
    rule = from_text(f"next_param = {operator}({operands})")
    p, state = one_tensor(x, backend, "float64", optimizer=rule)
    state.step({"p": y})
    return p


def usual_operands(operator, count=1001):
    rng = np.random.default_rng(0)
    spread, near_one = np.exp(rng.uniform(-700, 700, count)), rng.normal(1, 0.1, count)
    small = rng.normal(size=count) * np.geomspace(1e-20, 9, count)
    betas = 1 - np.geomspace(1e-6, 0.2, count)
    x = {
        "Exp": [rng.uniform(-700, 700, count), small],
        "Log": [spread, near_one],
        "Sin": [rng.uniform(-4, 4, count), np.pi / 2 * rng.integers(2**22, size=count)],
        "Tanh": [rng.uniform(-21, 21, count), small],
        "Pow": [betas, spread, near_one],
    }[operator]
    y = [rng.integers(1, 3000, count), rng.uniform(-1, 1, count), rng.normal(0, 30, count)]
    return np.concatenate(x), np.concatenate(y[: len(x)])


@pytest.mark.parametrize("backend", KERNELS, indirect=True)
@pytest.mark.parametrize("operator", EXACT)
def test_each_is_nearly_always_the_nearest_number_and_has_the_special_cases_of_c(operator, backend):
    arity = 2 if operator == "Pow" else 1
    usual = usual_operands(operator)
    edges = np.array(list(itertools.product([*EDGES, *np.negative(EDGES)], repeat=2))).T
    found = computed(operator, *np.hstack([usual, edges]), backend)
    found, at_edges = np.split(found, [len(usual[0])])

    with mpmath.workprec(200):
        exact = [float(EXACT[operator](*x)) for x in zip(*usual[:arity], strict=True)]
    np.testing.assert_array_max_ulp(found, exact, 1)
    assert np.mean(found != exact) < 0.01

    with np.errstate(all="ignore"):
        in_c = getattr(np, "power" if operator == "Pow" else operator.lower())(*edges[:arity])
    np.testing.assert_allclose(at_edges, in_c, rtol=2.0**-51, atol=5e-324)
    numbers = ~np.isnan(in_c)
    np.testing.assert_array_equal(np.signbit(at_edges)[numbers], np.signbit(in_c)[numbers])


def test_a_power_that_float64_holds_is_exact():
    betas, exponents = 1 - np.geomspace(1e-9, 0.9, 2098), np.arange(-1074.0, 1024)
    x, y = np.append(betas, np.full(2098, 2.0)), np.append(np.ones(2098), exponents)
    expected = np.append(betas, np.ldexp(1.0, exponents.astype(int)))
    np.testing.assert_array_equal(computed("Pow", x, y, "tvm"), expected)
