"""Print the public functions' arguments and the commands' options, for a release's fixture.

Usage: python tools/public_interface.py > tests/fixtures/interface-NAME.json
"""

import importlib
import inspect
import json

import click

from optgraph.cli import main

# Not optgraph.ort, whose classes need an environment of their own.
MODULES = ("optgraph", "optgraph.custom", "optgraph.testing", "optgraph.torch")


def arguments(function):
    """Each as [name, kind, default]. Nothing for what is not a Python function."""
    if not inspect.isfunction(function):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [
        [x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in parameters
    ]


def functions():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = arguments(value)
            ours = (x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("optgraph"))
            for member in {key for owner in ours for key in vars(owner)}:
                if member == "__init__" or not member.startswith("_"):
                    found[f"{path}.{member}"] = arguments(getattr(value, member))
    return found


def options():
    context = click.Context(main)
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {name: sorted(x for p in c.params for x in p.opts) for name, c in commands.items()}


if __name__ == "__main__":
    sections = {"functions": functions(), "options": options()}
    for key, section in sections.items():
        rows = (f"{json.dumps(name)}: {json.dumps(x)}" for name, x in sorted(section.items()))
        sections[key] = "{\n" + ",\n".join(rows) + "\n}"
    print("{" + ", ".join(f'"{key}": {text}' for key, text in sections.items()) + "}")
