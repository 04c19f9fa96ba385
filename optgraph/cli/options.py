"""Types of options that click lacks."""

import math
from typing import Any

import click


class NumberRange(click.FloatRange):
    """click's own range lets NaN through, which is neither below nor above it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number
