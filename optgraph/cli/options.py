"""What the commands' arguments share."""

import math
from collections.abc import Callable
from pathlib import Path

import click

import optgraph

PATH = click.Path(path_type=Path)


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--triple` and `--cpu` to a command."""
    triple = click.option("--triple", help="Such as aarch64-linux-gnu. [default: this machine's]")
    cpu = click.option(
        "--cpu",
        help="baseline, avx2, avx512, native or one of LLVM's names. "
        "[default: any CPU, with the best kernels for each]",
    )
    return triple(cpu(command))


def open_program(path: Path) -> "optgraph.Program":
    """The program of a manifest or a compiled folder. No kernels are built yet."""
    from optgraph.manifest.model_files import refuse_model_folder

    refuse_model_folder(path)
    return optgraph.load(path) if path.is_dir() else optgraph.compile(path, target="onnx")


class NumberRange(click.FloatRange):
    """A range of finite numbers. click's own lets NaN through."""

    def convert(
        self, value: float, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number
