"""Our declarations of onnxruntime's C API, against what tools/ort_layout.py found in its header."""

import json
import re
import subprocess

import pytest

from tests.support import ROOT

OURS = (ROOT / "optgraph/native/ort_api.h").read_text()
REAL = json.loads((ROOT / "tests/fixtures/onnxruntime-layout.json").read_text())


def complaints(header):
    functions = re.findall(r"Api_(\w+) =", header)
    body = re.search(r"uint32_t version;(.*)} CustomOp", header, re.S)[1]
    fields = re.findall(r"\*(\w+)[);]", body)
    assert len(functions) > 10 and len(fields) > 20
    ours = {f"OrtApi.{name}": f"Api_{name}" for name in functions}
    ours |= {f"OrtCustomOp.{x}": f"offsetof(CustomOp, {x}) / sizeof(void *)" for x in fields}
    ours |= {
        "OrtApiBase.GetApi": "offsetof(ApiBase, GetApi)",
        "ORT_FAIL": "FAILURE",
        "ORT_INVALID_ARGUMENT": "INVALID_ARGUMENT",
        "INPUT_OUTPUT_VARIADIC": "VARIADIC",
        # The operator answers 0 for each of these.
        "INPUT_OUTPUT_REQUIRED": "0",
        "ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED": "0",
        "OrtMemTypeDefault": "0",
    }
    claims = {name: f"{value} == {REAL[name]}" for name, value in ours.items()}
    claims["ORT_API_VERSION"] = f"API_VERSION <= {REAL['ORT_API_VERSION']}"
    source = header + "".join(f'_Static_assert({x}, "{name}");\n' for name, x in claims.items())
    command = ["cc", "-fsyntax-only", "-xc", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    return result.returncode, result.stderr


def test_our_declarations_match_the_real_header():
    assert complaints(OURS) == (0, "")


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("ParallelFor = 274", "ParallelFor = 273", "OrtApi.KernelContext_ParallelFor"),
        ("void *KernelCompute;", "void *KernelCompute; size_t extra;", "OrtCustomOp.KernelDestroy"),
        ("VARIADIC = 2", "VARIADIC = 1", "INPUT_OUTPUT_VARIADIC"),
    ],
)
def test_a_wrong_declaration_is_found(right, wrong, named):
    status, message = complaints(OURS.replace(right, wrong))
    assert status and named in message
