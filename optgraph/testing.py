"""Check in your own tests that a step has not changed its meaning."""

from optgraph.verify.steps import Step, compare_steps

__all__ = ["assert_equivalent"]


def assert_equivalent(a: Step, b: Step, *, require_proof: bool = False) -> None:
    """Fail, with the cause and a counterexample, unless two steps mean the same.

    Each is a manifest (a path or a dict), a compiled folder, an `.onnx` file, a `Program`, an
    `onnx.ModelProto` or an optimizer of `optgraph.torch`. A step that cannot be checked raises
    `OptgraphError`. It also fails if the verdict is `undecided`: there is no proof, and the test
    cases do not cover all that the two steps do differently.

    Args:
        a: The step to compare with, such as a golden graph.
        b: The step to check. It may keep an infinite weight that `a` turns into NaN.
        require_proof: Also fail if the steps merely agree on every case that was tried.
    """
    __tracebackhide__ = True
    result = compare_steps(a, b)
    if not result.passed or (require_proof and result.verdict != "proved"):
        raise AssertionError(str(result))
