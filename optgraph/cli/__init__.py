"""The `optgraph` command. Each command imports what it needs, so that `--help` is quick."""

import io
import sys
import warnings

import click

from optgraph import OptgraphError, OptgraphWarning, __version__
from optgraph.cli.average import average
from optgraph.cli.bench import bench
from optgraph.cli.compile import compile_manifest
from optgraph.cli.convert import convert
from optgraph.cli.embed import embed
from optgraph.cli.export import export
from optgraph.cli.init import init
from optgraph.cli.inspect import inspect
from optgraph.cli.output import plain
from optgraph.cli.tune import tune
from optgraph.cli.verify import verify


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    """Shows our warnings and errors as plain lines, and exits with 2 after an error."""

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.simplefilter("default", OptgraphWarning)
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except OptgraphError as error:
                raise _BadInput(plain(str(error), lines=True)) from None
            except MemoryError as error:
                raise _BadInput(f"not enough memory: {error}") from None


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    click.echo(f"Warning: {plain(str(message), lines=True)}", err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="optgraph")
def main() -> None:
    """Compile a model's optimizer step to standard ONNX and to fused native kernels."""


_COMMANDS = init, compile_manifest, inspect, verify, bench, tune, embed, export, convert, average
for _command in _COMMANDS:
    main.add_command(_command)
