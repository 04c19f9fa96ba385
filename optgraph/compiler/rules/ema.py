"""The exponential moving average of the weights: s = s + (1 - d) (p - s).

The decay d depends on how many updates there have been. Until `update_after_step` has passed,
and always on the first update, d is 0 and s is a copy of p.
"""

from collections.abc import Mapping

from optgraph.language.symbolic import Symbol, clamp, equal, is_finite, quotient, where


def ema_schedule(kind: str, done: Symbol, hyper: Mapping[str, Symbol]) -> tuple[Symbol, Symbol]:
    """Whether the average is updated after `done` earlier steps, and with which decay."""
    decay, after = hyper["ema_decay"], hyper["ema_update_after_step"]
    every = clamp(hyper["ema_update_every"], low=1).astype("int64")
    due = equal(quotient(done, every) * every, done)
    k = clamp(done - after, low=0)
    # How many values the average will hold, counting from the last copy.
    n = clamp(quotient(done, every) - quotient(after, every) + 1.0, low=1)

    match kind:
        case "constant":
            d = decay
        case "ratio":
            d = (1 + k) / (10 + k)
        case "warm":
            d = 1 - (1 + k / hyper["ema_gamma"]) ** -hyper["ema_power"]
        case "debiased":
            d = 1 - (1 - decay) / (1 - decay**n)
        case "swa":
            d = 1 - 1 / n
        case _:
            d = (1 - 1 / n) ** (hyper["ema_gamma"] + 1)
    return due, where(k > 0, clamp(d, hyper["ema_min_decay"], decay), 0)


def blend(s: Symbol, p: Symbol, a: Symbol) -> Symbol:
    """s + a (p - s). An infinite s would meet itself there as inf - inf, so it takes p alone."""
    return s + where(is_finite(s), a * (p - s), p)


def evaluated(*, p: Symbol, towards: Symbol, share: Symbol) -> dict[str, Symbol]:
    """The weight that `eval()` would give, which is the one to average for a rule with modes."""
    return {"p": blend(p.astype(towards.dtype), towards, share)}


def ema(*, s: Symbol, p: Symbol, d: Symbol, due: Symbol) -> dict[str, Symbol]:
    """The next average `s`, which takes in the weight `p` with the decay `d` if that is due."""
    p = p.astype(s.dtype)
    # A copy must be exact, and must not keep a NaN that the average holds.
    blended = where(equal(d, 0), p, blend(s, p, 1 - d))
    return {"s": where(due, blended, s)}
