"""Look for the fastest schedule, one setting at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from optgraph.api.command_device import device_for_command
from optgraph.api.program import Program, compiled_step
from optgraph.base.cores import available_cores
from optgraph.bench.measure import sample_data, time_rounds
from optgraph.format.plan import CHOICES, Schedule
from optgraph.runtime.arrays.devices import CPU, copies_on, find_device
from optgraph.runtime.state.train_state import bound_state

# A smaller gain is as likely to be noise.
_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class Outcome:
    """The schedule that a search chose, and its speed over the default's."""

    # The default, unless another beat it in a run of their own.
    schedule: Schedule
    speed_up: float
    # Each setting's values, with their median times in milliseconds.
    trials: dict[str, dict[int | None, float]]


def space(device_name: str) -> dict[str, tuple[int | None, ...]]:
    """The settings of a schedule that matter on a device, each with the values to try."""
    if find_device(device_name) is not CPU:
        return {"block": CHOICES["block"]}
    cores = available_cores()
    fewer = (2**power for power in range(cores.bit_length()) if 2**power < cores)
    return {key: x for key, x in CHOICES.items() if key != "block"} | {"threads": (None, *fewer)}


def search(
    program: Program, device_name: str, seconds: float, starting: Callable[[str], object]
) -> Outcome:
    """Time each value of each setting for about `seconds` in all, keeping the best so far.

    `starting` is called with the name of each setting in turn, and then for the final run.
    """
    spec = compiled_step(program).spec
    device, settings = device_for_command(device_name, compiled_step(program)), space(device_name)
    params, grads = sample_data(spec)
    # All candidates step one state, so this needs no more memory than training does.
    state = program.bind(copies_on(device, params))
    bound, grads = bound_state(state), copies_on(device, grads)
    del params

    def stepper(schedule: Schedule) -> Callable[[], object]:
        backend = compiled_step(program).native_backend(device, schedule)(
            bound.arrays, bound.threads
        )

        def step() -> object:
            bound.backend = backend
            return state.step(grads, loss=1.0).applied  # which waits for a GPU

        return step

    def race(schedules: Iterable[Schedule]) -> dict[Schedule, float]:
        """Each schedule's milliseconds, taken relative to their rounds to cancel the drift."""
        rounds = time_rounds({x: stepper(x) for x in schedules}, seconds / (len(settings) + 1))
        times = np.array(list(rounds.values()))
        typical = np.exp(np.log(times).mean(axis=0))
        steady = np.median(times / typical, axis=1) * np.median(typical)
        return dict(zip(rounds, steady.tolist(), strict=True))

    best, trials = Schedule(), {}
    for key, choices in settings.items():
        starting(key)
        times = race(replace(best, **{key: choice}) for choice in choices)  # type: ignore[arg-type]
        trials[key] = {getattr(schedule, key): ms for schedule, ms in times.items()}
        fastest = min(times, key=lambda schedule: times[schedule])
        if times[best] > _LEAST_GAIN**0.5 * times[fastest]:
            best = fastest
    # The fastest of many is flattered by luck, so it has to win again.
    starting("the winner")
    final = race({Schedule(), best})
    gain = final[Schedule()] / final[best]
    return Outcome(best, gain, trials) if gain >= _LEAST_GAIN else Outcome(Schedule(), 1.0, trials)
