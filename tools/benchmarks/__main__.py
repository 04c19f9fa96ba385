"""Run the benchmarks, each in a process of its own, and put their figures into the docs.

The rows of each are saved in build/benchmarks when it ends. If one fails, the others still run.
"""

import argparse
import json
import os
import subprocess
import sys
import time

from optgraph.base.cores import available_cores
from tools.benchmarks import charts, headline, publish
from tools.benchmarks.cells import table_row
from tools.benchmarks.harness import IN_TRAINING_ENVIRONMENT, NAMES, ROOT, rows_of

SAVED = ROOT / "build/benchmarks"
# One that hangs must not keep the others from running.
LONGEST_SECONDS = 300


def measure_here(name, is_tiny):
    """Runs one benchmark in this process. Prints its rows, and saves them unless they are tiny."""
    rows = []
    for table, *cells in rows_of(name, is_tiny, charts=None if is_tiny else SAVED):
        print(f"{table}: {table_row(*cells)}", flush=True)
        rows.append([table, *cells])
    if not is_tiny:
        (SAVED / f"{name}.json").write_text(json.dumps(rows))


def measure_apart(name, is_tiny):
    """Runs one benchmark in a new process, and returns whether it succeeded."""
    python = sys.executable
    if name in IN_TRAINING_ENVIRONMENT:
        python = ROOT / ".venv-training/bin/python"
    # Left alone, torch would count two virtual cores of one physical core as one.
    environment = {"OMP_NUM_THREADS": str(available_cores()), "MKL_DYNAMIC": "false"}
    environment |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [python, "-m", __package__, name, "--here"]
    if is_tiny:
        command.append("--tiny")
        environment["TORCHDYNAMO_DISABLE"] = "1"
    else:
        (SAVED / f"{name}.json").unlink(missing_ok=True)
    start = time.perf_counter()
    try:
        subprocess.run(
            command, cwd=ROOT, env=os.environ | environment, check=True, timeout=LONGEST_SECONDS
        )
    except (OSError, subprocess.SubprocessError) as error:
        print(f"== {name} failed: {error}", flush=True)
        return False
    print(f"== {name} took {time.perf_counter() - start:.0f} s", flush=True)
    return True


def publish_saved(name):
    """Puts a benchmark's saved rows and chart into the docs, and returns what went wrong."""
    if not (saved := SAVED / f"{name}.json").exists():
        return [f"the benchmark {name} has no saved rows"]
    publish.copy_charts(ROOT, SAVED.glob(f"{name}.svg"))
    return publish.fill_tables(ROOT, json.loads(saved.read_text()))


def publish_summaries():
    """Makes the charts and the README's headline from the tables, and returns what went wrong."""
    tables = publish.read_tables(ROOT)
    charts.draw(ROOT, tables)
    return publish.fill_tables(ROOT, headline.rows(tables))


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}; by default all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tiny", action="store_true", help="only check that they run")
    mode.add_argument("--publish", action="store_true", help="then update the tables and charts")
    mode.add_argument("--publish-saved", action="store_true", help="do only that, from saved rows")
    parser.add_argument("--here", action="store_true", help="start no process, as for a profiler")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(NAMES)):
        parser.error(f"there is no benchmark {unknown[0]!r}")

    SAVED.mkdir(parents=True, exist_ok=True)
    publishes, problems = options.publish or options.publish_saved, []
    for name in options.names or NAMES:
        if options.here:
            measure_here(name, options.tiny)
        elif not options.publish_saved and not measure_apart(name, options.tiny):
            problems.append(f"the benchmark {name} failed; repeat it with: make bench ONLY={name}")
            continue
        if publishes:
            problems += publish_saved(name)
    if publishes:
        problems += publish_summaries()
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
