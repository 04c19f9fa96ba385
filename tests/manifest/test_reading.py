"""Files as people save them, and the messages for their mistakes."""

import json
import textwrap

import pytest
from ruamel.yaml import YAML

from optgraph import OptgraphError, OptgraphWarning
from optgraph.manifest.document import from_file
from optgraph.manifest.resolve import read_manifest
from tests.support import ROOT

PLAIN = """\
parameters:
  gewicht.größe: [10000, 4]
  权重😀: {shape: [], dtype: bfloat16}
optimizer:
  kind: adamw
  lr: 0.001
"""
ADAM = "optimizer: {kind: adam}\n"
ONE = "parameters: {w: [2]}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="m.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return read_manifest(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read(("\ufeff" + PLAIN).replace("\n", newline).encode(encoding)) == read(PLAIN)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_yaml_in_another_encoding_is_refused(read, encoding):
    with pytest.raises(OptgraphError, match="m.yaml:1: not UTF-8.*save it as UTF-8"):
        read(PLAIN.encode(encoding))


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        ("adamw", "AdamW"),
        ("bfloat16", "bf16"),
        ("bfloat16", "torch.BFloat16"),
        ("0.001", "1e-3"),
        ("0.001", '"1e-3"'),
        ("0.001", "!!float 1.E-3"),
        ("10000", "10_000"),
        ("10000", "010000"),
        ("10000", "1e4"),
        (" 0.001", "\t0.001\t# after tabs"),
        ("parameters", "%YAML 1.2\n---\nparameters"),
        ("0.001\n", "0.001\n...\n---\n"),
    ],
)
def test_other_spellings(read, plain, other):
    assert read(PLAIN.replace(plain, other)) == read(PLAIN)


CONTENT = {
    "parameters": {"gewicht.größe": (10000, 4), "权重😀": {"shape": [], "dtype": "bfloat16"}},
    "optimizer": {"kind": "adamw", "lr": 1e-3},
}


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize(("name", "escapes"), [("m.json", True), ("M.JSON", True), ("m", False)])
def test_json_and_dicts(read, indent, name, escapes):
    text = json.dumps(CONTENT, indent=indent, ensure_ascii=escapes)
    assert read(text, name) == read_manifest(CONTENT) == read(PLAIN)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_of_json(read, encoding, newline):
    text = json.dumps(CONTENT, indent=1, ensure_ascii=False).replace("\n", newline)
    assert read(text.encode(encoding), "m.json") == read(PLAIN)


@pytest.mark.parametrize("odd", "\x7f\x80\x85\x9f\u2028\u2029\ufeff\uffff")
def test_a_name_is_what_json_says(read, odd):
    name = f"a {odd} b"
    content = {"parameters": {name: []}, "ema": {}, "groups": [{"name": name, "match": name}]}
    spec = read(json.dumps(content, ensure_ascii=False).encode(), "m.json")
    assert spec.parameters[0].name == spec.groups[0].name == name


def test_scalars_of_json_are_read_as_their_keys_need(read):
    text = """{"parameters": {"1.50": [2.0], "true": [], "x": {"tied_to": 1.50}},
        "optimizer": {"kind": "adam", "amsgrad": true}, "groups": [{"match": true}]}"""
    assert read(text, "m.json") == read(text)
    assert read(text, "m.json").ties == {"x": "1.50"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"ema": {},\n"parameters": {\n"w": [],\n"w":\n[]}}', ":4: 'w' is given twice.*line 3"),
        ('{"parameters": {"w": [\n1]},\n"ema": {\n\n"decy": 1}}', ":5: ema.decy: unknown key"),
        ('{"ema": {}, "parameters": {"w": []},\n"groups": [\n{"match": "v"}]}', r":3: groups\[0"),
        ('{"parameters": {"w": []},\n"ema": {"decay": NaN}}', ":2: ema.decay: .*finite"),
        ('{"parameters": {"\\ud83d": []}, "ema": {}}', "half of a surrogate"),
        ('{"ema": {}\n"parameters": {}}', ":2: not valid JSON: Expecting ',' .* column 1"),
        ('{\n# a comment\n"ema": {}}', r":2: not valid JSON.*\.yaml"),
        ('{"ema": {}}\n{}', ":2: not valid JSON: Extra data"),
        ("", ":1: not valid JSON"),
        (b'{\n"\xe9": 1}', ":2: not UTF-8"),
        pytest.param("\n" + "[" * 100_000, ":2: .*32 levels", id="depth"),
        pytest.param(json.dumps(dict.fromkeys(range(100_001))), "100,000", id="entries"),
    ],
)
def test_mistakes_in_json(read, text, message):
    with pytest.raises(OptgraphError, match=message):
        read(text, "m.json")


def test_the_values_of_json_are_counted(read, monkeypatch):
    monkeypatch.setattr("optgraph.format.limits.MAX_VALUES", 9)
    with pytest.raises(OptgraphError, match="more values than the limit"):
        read(json.dumps([[0] * 4] * 2), "m.json")


def test_colons_and_question_marks_need_no_quotes(read):
    spec = read(
        """
        parameters: {dense/kernel:0: [1], onnx::MatMul_1: [2]}
        optimizer: adam
        groups: [{name: second, match: [onnx::MatMul_?]}]
        """
    )
    placed = {p.name: spec.groups[p.group].name for p in spec.parameters}
    assert placed == {"dense/kernel:0": "default", "onnx::MatMul_1": "second"}


def test_names_stay_text(read):
    spec = read(
        """
        parameters: {no: [010], on: [], 0: [], 1.50: [], null: [], x: {tied_to: 1.50}}
        optimizer: {kind: adam}
        groups: [{name: 007, match: no}]
        """
    )
    assert [p.name for p in spec.parameters] == ["no", "on", "0", "1.50", "null"]
    assert spec.parameters[0].shape == (10,)
    assert spec.ties == {"x": "1.50"}
    assert spec.groups[spec.parameters[0].group].name == "007"


def test_anchors_and_merge_keys(read):
    spec = read(
        """
        parameters:
          a: &half {shape: &size [3], dtype: f16}
          b: {<<: *half, dtype: f64}
          c: *size
        optimizer: {kind: adam}
        groups:
          - &slow {match: a, lr: 1e-5}
          - {<<: [*slow, {eps: 1, lr: 2}], match: b}
        """
    )
    assert [(p.shape, p.dtype) for p in spec.parameters] == [
        ((3,), "float16"),
        ((3,), "float64"),
        ((3,), "float32"),
    ]
    assert (spec.groups[1].hyper["lr"], spec.groups[1].hyper["eps"]) == (1e-5, 1)


def test_braces(read):
    spec = read('parameters: {"l.{08..10}.{a,b{1,2}}": [1], "x\\\\{1,2\\\\}": [1]}\n' + ADAM)
    expected = [f"l.{n}.{s}" for n in ("08", "09", "10") for s in ("a", "b1", "b2")]
    assert [p.name for p in spec.parameters] == [*expected, "x{1,2}"]


def test_groups_first_match_wins_and_inherits(read):
    spec = read(
        """
        parameters: {ice.w: [2, 2], a.w: [2, 2], a.b: [2], "b[0]": [2, 2], c: [2, 2],
                     head: {tied_to: c}, A.w: [2, 2]}
        optimizer: {kind: adamw, lr: 0.5}
        groups:
          - {match: "ice.*", frozen: true}
          - {name: small, match: "a.*", ndim: 1, weight_decay: 0}
          - {name: keras, match: ["a.*", "b[0]", head], convention: keras}
        """
    )
    placed = {p.name: spec.groups[p.group].name for p in spec.parameters}
    assert placed == {
        "a.w": "keras",
        "a.b": "small",
        "b[0]": "keras",
        "c": "keras",
        "A.w": "default",
    }
    assert [tensor.name for tensor in spec.frozen] == ["ice.w"]
    keras = spec.groups[1]
    assert (keras.hyper["lr"], keras.hyper["eps"], keras.rule["eps_mode"]) == (0.5, 1e-7, "raw")


def test_a_group_left_with_nothing_warns(read):
    with pytest.warns(OptgraphWarning, match=r"m.yaml:3: groups\[1\].*earlier groups"):
        read(ONE + ADAM + "groups: [{ndim: 1}, {match: w, lr: 1}]")


@pytest.mark.parametrize(
    ("more", "skips"),
    [
        ("", False),
        ("clip: {norm: 1}", True),
        ("clip: {norm: 1, scope: tensor}", True),
        ("clip: {value: 1}", False),
        ("clip: {norm: 1}\nskip_nonfinite: false", False),
    ],
)
def test_the_skip_is_on_where_it_is_free(read, more, skips):
    assert read(ONE + ADAM + more).skip_nonfinite is skips


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE + "optimizer:\n  kind: adam\n  lr: 1\n  lr: 2", r":5: 'lr' is given twice.*line 4"),
        (
            ONE + "optimizer:\n  kind: adam\n  weight_decy: 1",
            r"m.yaml:4: optimizer.weight_decy: unknown key.*did you mean 'weight_decay'",
        ),
        (ONE + "optimiser: {}", ":2: .*did you mean 'optimizer'"),
        (ONE + "optimizer: {lr: 1}", ":2: optimizer: needs the key 'kind'"),
        (ONE + "optimizer: {kind: tiger}", "expected one of adam, adamw, sparse_adam, sgd"),
        (ONE + "optimizer: {kind: adam, lr: -1}", "lr: must be at least 0, got -1"),
        (ONE + "optimizer: {kind: adam, lr: .nan}", "expected a number"),
        (ONE + "optimizer: {kind: adam, lr: inf}", "finite"),
        (ONE + "optimizer: {kind: adam, lr: true}", "expected a number"),
        (ONE + "optimizer: {kind: adam, lr: }", "expected a number, got nothing"),
        (ONE + "optimizer:\n kind: adam\n lr: 0,001", "use a point"),
        (ONE + "optimizer: {kind: adam, betas: [0.9, 1]}", "below 1, got 1"),
        (ONE + "optimizer: {kind: adam, momentum: 0.9}", "setting of sgd"),
        (ONE + "optimizer: {kind: sgd, eps: 1}", "setting of adam"),
        (ONE + "optimizer: {kind: sgd, nesterov: true}", "needs a momentum"),
        (ONE + "optimizer: {kind: sgd, convention: keras}", "only the torch"),
        (ONE + "optimizer: {kind: adam, cautious: true}", "needs `decay: before`"),
        (ONE + "optimizer: {kind: adam, convention: optax, weight_decay: 1}", "no effect"),
        (ONE + ADAM + "groups:\n - {match: [w, W]}", r":4: groups\[0\].match\[1\]: 'W' matches no"),
        (ONE + ADAM + "groups: [{ndim: 1}, {match: w, frozen: true}]", "cannot freeze 'w'"),
        (ONE + ADAM + "groups: [{match: w, frozen: true}]", "every parameter is frozen"),
        (ONE + ADAM + "groups: [{match: w, frozen: true, lr: 1}]", "no effect on a frozen"),
        (ONE + ADAM + "groups: [{name: default, match: w}]", "is taken"),
        (ONE + ADAM + "groups: [{lr: 1}]", "needs `match`, `ndim` or both"),
        (ONE + ADAM + "groups: [{match: w, kind: tiger}]", "expected one of adam, adamw"),
        (ONE + ADAM + "groups: {match: w}", "expected a list"),
        (ONE + ADAM + "groups:\n- match: *.bias", ":4: .*quotes"),
        (ONE + ADAM + "schedule: {kind: cosine}", "needs `total_steps`"),
        (ONE + ADAM + "schedule: {kind: linear, warmup_steps: 9, total_steps: 5}", "more than"),
        (ONE + ADAM + "schedule: {kind: constant, warmup_steps: 0.1}", "whole number"),
        (ONE + ADAM + "clip: {norm: 1, value: 1}", "either"),
        (ONE + ADAM + "clip: {norm: 0}", "above 0"),
        (ONE + ADAM + "clip: 1.0", "expected a mapping"),
        (ONE + ADAM + "ema:", "is empty"),
        (ONE + ADAM + "ema: {gamma: 2}", "no effect on the constant"),
        (ONE + ADAM + "ema: {schedule: debiased, decay: 1}", "below 1"),
        (ONE + ADAM + "precision: {moments: fp16}", "would underflow"),
        (ONE + "ema: {}\nclip: {norm: 1}", "no effect without"),
        (ONE, "nothing to do"),
        (ADAM, "no tensors"),
        ("", "is empty"),
        ("- a", "expected a mapping"),
        (ADAM + "parameters: {w: 3}", "expected a shape"),
        (ADAM + "parameters: {w: [-1]}", "whole number"),
        (ADAM + "parameters: {w: {dtype: f16}}", "needs a shape"),
        (ADAM + "parameters: {w: {shape: [], dtype: int8}}", "expected one of float16"),
        (ADAM + "parameters: {w: {tied_to: v}}", "no parameter 'v'"),
        (ADAM + "parameters: {w: {tied_to: v}, v: {tied_to: w}}", "circle"),
        (ADAM + "parameters: {w: [1], v: {tied_to: w, shape: [2]}}", "tied names are one"),
        (ADAM + 'parameters: {"w{1,2}": [1], w2: [1]}', "'w2' is already given"),
        (ADAM + 'parameters: {"a\\0": [1]}', "NUL"),
        (ADAM + ONE + "running_state: {w: [2]}", "already given"),
        (ADAM + "parameters:\n\tw: [1]", ":3: .*not tabs"),
        (ADAM + "parameters: !!python/object/apply:os.getcwd []", "tag.*not allowed"),
        (ADAM + "parameters: &a {w: *a}", "no finished anchor"),
        (ONE + "---\n" + ADAM, "second YAML document"),
        (ONE.encode() + b"# \xe9\n", ":2: not UTF-8"),
        (ONE + "ema:\n  decay:\xa00.9\n  gamma: 1", ":4: .*no-break space"),
        (ONE + ADAM + "# \x7f", ":3: .*control characters"),
        (ADAM + 'parameters: {"\\ud83d\\ude00": []}', r":2: .*write the character.*\.json"),
    ],
)
def test_mistakes(read, text, message):
    with pytest.raises(OptgraphError, match=message):
        read(text)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))
CHAIN = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 40))
PAST_THE_LIMITS = {
    "bytes": ("#" * (16 << 20) + "\n", "16 MiB"),
    "depth": ("a: " + "[" * 100_000, "32 levels"),
    "depth by aliases": (CHAIN, "32 levels"),
    "aliases": (BOMB, "aliases expand"),
    "a range": (ADAM + 'parameters: {"w{1..99999999999}": []}', "100,000"),
    "a product": (ADAM + f'parameters: {{"{"{a,b}" * 60}": []}}', "100,000"),
    "a sum": (ADAM + 'parameters: {"a{1..60000}": [], "b{1..60000}": []}', "100,000"),
    "entries": ("parameters:\n" + "".join(f" w{n}: []\n" for n in range(100_001)), "100,000"),
    "elements": (ADAM + "parameters: {w: [1048576, 1048577]}", r"2\^40"),
}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_limits(read, name):
    text, limit = PAST_THE_LIMITS[name]
    with pytest.raises(OptgraphError, match=limit):
        read(text.encode())


def test_a_dict_that_holds_itself():
    content = {}
    content["parameters"] = content
    with pytest.raises(OptgraphError, match="32 levels"):
        read_manifest(content)


@pytest.mark.parametrize("source", [None, 3, b"m.yaml", "no such file.yaml", ".", "a\0b"])
def test_what_is_not_a_manifest(source):
    with pytest.raises(OptgraphError):
        read_manifest(source)


@pytest.mark.parametrize("path", sorted(ROOT.glob("[et]*/**/*.yaml")), ids=lambda path: path.name)
def test_the_samples_read_as_another_parser_of_yaml_1_2_reads_them(path):
    assert from_file(path).content == YAML(typ="base", pure=True).load(path)
