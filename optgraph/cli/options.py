"""What the commands' arguments share."""

import math
from pathlib import Path
from typing import Any

import click

import optgraph

PATH = click.Path(path_type=Path)


def open_program(path: Path) -> "optgraph.Program":
    """A manifest or a compiled folder."""
    return optgraph.load(path) if path.is_dir() else optgraph.compile(path, target="onnx")


class NumberRange(click.FloatRange):
    """click's own range lets NaN through, which is neither below nor above it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number
