"""Results as JUnit XML, which CI services display."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from optgraph.base.files import writing
from optgraph.cli.output import plain

_SUITE = "optgraph verify"


class Outcome(NamedTuple):
    name: str
    kind: str  # passed | failure | error
    text: str


def is_our_report(path: Path) -> bool:
    """Whether a file is a report that `write_report` wrote, and so may be overwritten."""
    try:
        with path.open("rb") as file:
            return path.is_file() and f'<testsuite name="{_SUITE}"'.encode() in file.read(200)
    except OSError:
        return False


def write_report(path: Path, subject: str, outcomes: Sequence[Outcome]) -> None:
    kinds = [outcome.kind for outcome in outcomes]
    counts = {
        "tests": len(kinds),
        "failures": kinds.count("failure"),
        "errors": kinds.count("error"),
    }
    root = ElementTree.Element("testsuites")
    attributes = {"name": _SUITE} | {key: str(count) for key, count in counts.items()}
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for name, kind, text in outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname=plain(subject), name=name)
        message = {} if kind == "passed" else {"message": plain(text.partition("\n")[0])}
        detail = ElementTree.SubElement(case, "system-out" if kind == "passed" else kind, message)
        detail.text = plain(text, lines=True)
    ElementTree.indent(root)
    with writing(path) as file:
        file.write(ElementTree.tostring(root, "utf-8", xml_declaration=True))
