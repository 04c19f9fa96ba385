"""Measure onnxruntime's C header, which its wheels lack, for the test of our declarations.

    python tools/ort_layout.py onnxruntime_c_api.h > tests/fixtures/onnxruntime-layout.json

The header is in each release's archive. Its tables only ever grow, so this needs repeating only if
the operator starts to use something newer than the file.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

STRUCTS = ("OrtApiBase", "OrtApi", "OrtCustomOp")
CONSTANTS = (
    "ORT_API_VERSION",
    "ORT_FAIL",
    "ORT_INVALID_ARGUMENT",
    "INPUT_OUTPUT_REQUIRED",
    "INPUT_OUTPUT_VARIADIC",
    "ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED",
    "OrtMemTypeDefault",
)


def measure(header):
    """The constants, and the place of each function in its struct, counted in pointers."""
    source = subprocess.check_output(["cc", "-E", "-P", "-w", header], text=True)
    expressions = {name: name for name in CONSTANTS}
    for struct in STRUCTS:
        body = re.search(rf"struct {struct} {{(.*?)}};", source, re.S)[1]
        for member in filter(str.strip, body.split(";")):
            if function := re.search(r"\(\s*\*\s*(\w+)\)", member):
                place = f"offsetof({struct}, {function[1]}) / sizeof(void *)"
                expressions[f"{struct}.{function[1]}"] = place
    prints = "".join(f'printf("%ld ", (long)({x}));' for x in expressions.values())
    program = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\n'
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-xc", "-", "-o", f"{folder}/measure"]
        subprocess.run(command, input=f"{program}int main() {{{prints}}}", text=True, check=True)
        numbers = subprocess.check_output([f"{folder}/measure"]).split()
    return dict(zip(expressions, map(int, numbers), strict=True))


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]).resolve()), indent=0))
