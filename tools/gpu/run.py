"""Checks optgraph's kernels on this machine's card, then times them in real training loops.

It is the `run.py` of a GPU bundle. In a clone, `make gpu` runs it on what gpu_bundle.py has filled.
"""

import argparse
import os
import sys
import zipfile
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
# Both loops' weights, gradients and state, and one loop's activations.
BYTES_NEEDED = {"150M": 20 << 30, "1.2B": 72 << 30}


def use_the_bundle():
    """Unpack the bundle's wheels, and use them and its cache.

    The machine's own packages come first, since its torch was installed to fit them.
    """
    cuda = f"cuda{(torch.version.cuda or '13').partition('.')[0]}"
    for wheel in (*HERE.glob("wheels/*.whl"), *HERE.glob(f"wheels/{cuda}/*.whl")):
        zipfile.ZipFile(wheel).extractall(HERE / "site")
    sys.path.append(str(HERE / "site"))
    os.environ["OPTGRAPH_CACHE_DIR"] = str(HERE / "cache")


def time_the_loops(is_small):
    """Print the table of every race, on each model that fits the card."""
    from cells import compared, ms, table_row
    from loops import RACES, SHAPES
    from timing import copy_bandwidth, run_race

    if is_small:
        shapes, rounds, copied = {"150M, shrunk": SHAPES["150M"].shrunk()}, (0, 1), 1 << 16
    else:
        free, _ = torch.cuda.mem_get_info()
        shapes = {name: x for name, x in SHAPES.items() if BYTES_NEEDED[name] <= free}
        rounds, copied = (3, 15), 1 << 30
    if not shapes:
        sys.exit(f"The loops need {min(BYTES_NEEDED.values()) >> 30} GiB of free GPU memory.")
    bandwidth = copy_bandwidth(copied, sum(rounds))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"A copy moves {bandwidth / 1e6:,.0f} GB/s. Times are in milliseconds.")
    print(
        "| Step | Model | Ours | torch's | Speed-up | Of a copy's bandwidth | Our host "
        "| torch's host | Our iteration | torch's iteration |"
    )
    for name, race in RACES.items():
        for model, shape in shapes.items():
            ours, theirs, moved = run_race(race, shape, *rounds)
            # In backward, the step's own time is hidden in the iteration's.
            step = [""] * 3 if race.is_in_backward else compared(ours.step, theirs.step)
            share = f"{moved / ours.step / bandwidth:.0%}" if moved else ""
            rest = map(ms, (ours.host, theirs.host, ours.iteration, theirs.iteration))
            print(table_row(name, model, *step, share, *rest), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny loops, for an emulator")
    is_small = parser.parse_args().small
    if not torch.cuda.is_available():
        sys.exit("torch finds no card.")
    if not hasattr(torch.optim, "Muon"):
        sys.exit("The loops are timed beside torch.optim.Muon, which needs torch 2.9 or newer.")
    use_the_bundle()
    from checks import check

    results = [check(folder) for folder in sorted(HERE.glob("checks/*"))]
    if not results or not all(results):
        sys.exit("The check failed.")
    time_the_loops(is_small)


if __name__ == "__main__":
    main()
