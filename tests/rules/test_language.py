"""A rule made by `custom.rule` gets all that a built-in optimizer gets."""

import copy
import inspect
import pickle
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import optgraph
from optgraph import OptgraphError, custom, optimizers
from optgraph.manifest.resolve import read_manifest
from tests.embed.test_plain_onnxruntime import embedded
from tests.export.host import Host, export
from tests.rules import user_rules
from tests.rules.user_rules import MANIFEST, row_normed, signum
from tests.support import (
    ROOT,
    assert_close,
    assert_identical,
    assert_states_close,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_command,
    spec_of,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def alone(rule, shape=(3, 4), **settings):
    return {"parameters": {"w": list(shape)}, "optimizer": {"kind": rule, **settings}}


def in_a_notebook(source):
    """The last rule of some source that no module holds."""
    namespace = {"__name__": "__main__", "custom": custom}
    exec(compile(source, "<cell>", "exec"), namespace)
    return list(namespace.values())[-1]


def with_sign(sign, lr=0.1):
    return in_a_notebook(
        f"@custom.rule\ndef mine(param, grad, m=custom.state(), lr={lr}, flag=False):\n"
        f"    return {{'param': param - lr * m, 'm': m + ({sign} * grad if flag else grad)}}"
    )


def test_several_rules_side_by_side_follow_their_equations(backend):
    program = compiled(MANIFEST)
    params, all_grads = random_params(program), [random_grads(program, n) for n in range(3)]
    expected = user_rules.expected(params, all_grads)
    state = program.bind(params, backend=backend)
    for grads in all_grads:
        state.step(grads)
    for name in expected:
        assert_close(state.params[name], expected[name], name)
    assert state.slots["wide"]["squares"].shape == (3, 1)
    assert state.slots["tall"]["squares"].shape == (1, 4)


def test_a_run_resumes_exactly_from_its_record_and_its_folder():
    program, state = bound(MANIFEST)
    train(program, state, range(2))
    state.save("record.safetensors")
    program.save("folder")
    resumed = optgraph.load("folder").bind(random_params(program, 1))
    resumed.load("record.safetensors")
    for one in (state, resumed):
        one.groups["anchored"].weights = (0.1, 0.2)
        train(program, one, range(2, 4))
    assert_identical(contents(resumed), contents(state))
    with pytest.raises(OptgraphError, match="beta.* below 1"):
        resumed.groups["rows"].beta = 1
    assert "signum@" in run_command("inspect", "record.safetensors")
    assert re.search(r"(?s)row_normed@.*passes\s.*2", run_command("inspect", "folder"))


def test_verify_checks_the_kernels_against_the_rules_graphs():
    compiled(MANIFEST).save("folder")
    run_command("verify", "folder")


def as_a_users(kind):
    """A built-in optimizer's function, as if a user had decorated it."""
    changes = {"is_registered": False, "forms": {}, "given_formula": None}
    return replace(optimizers.find(kind), sums_all=False, common=(), **changes)


@pytest.mark.parametrize("kind", optimizers.OPTIMIZERS)
def test_what_a_built_in_declares_is_what_its_graph_shows(kind):
    built_in, traced = optimizers.find(kind), as_a_users(kind)
    traced.sums_tensors = bool(traced.matrix)
    settings = dict.fromkeys(built_in.common[1:2], 0.5) | dict.fromkeys(built_in.common[4:], 2)
    (ours, numbers), (theirs, their_numbers) = (x.resolve(settings) for x in (built_in, traced))
    assert numbers == their_numbers
    assert (ours.sums_all, ours.reads_loss) == (theirs.sums_all, theirs.reads_loss)
    assert set(theirs.common) <= set(ours.common)
    assert built_in.sums_in(ours) == optimizers.of_rule(theirs).sums_in(theirs)


def side_by_side(kinds):
    """The states after some steps of these built-in optimizers, and of a user's copies of them."""
    shapes = {"wide": [3, 5], "tall": [6, 2, 2], "vector": [33]}
    decays, results = dict.fromkeys(kinds, 0.1) | {"sparse_adam": 0}, []
    for rule_of in (str, as_a_users):
        manifest = {
            "parameters": {f"{kind}.{name}": x for kind in kinds for name, x in shapes.items()},
            "optimizer": "sgd",
            "groups": [
                {"match": f"{x}.*", "kind": rule_of(x), "weight_decay": decays[x]} for x in kinds
            ],
            "ema": {"decay": 0.5},
        }
        program, state = bound(manifest, "onnxruntime")
        train(program, state, range(3))
        results.append({k.removeprefix("slot/"): x for k, x in contents(state).items()})
    return results


def test_a_users_copy_of_a_built_in_gives_the_same_bits():
    assert_identical(*side_by_side(["adamw", "lamb", "muon", "schedule_free_adamw"]))


@pytest.mark.slow
def test_a_user_could_have_written_every_built_in():
    assert_states_close(*side_by_side(list(optimizers.OPTIMIZERS)))


def test_a_saved_rule_needs_nothing_repeated():
    signum.save("signum.onnx")
    onnx.checker.check_model(onnx.load("signum.onnx"), full_check=True)
    Path("m.yaml").write_text(
        "parameters: {w: [3, 4]}\n"
        "optimizer: {kind: custom, graph: signum.onnx, beta: 0.5}\n"
        "groups: [{match: w, nesterov: yes, weight_decay: 1e-1}]"
    )
    manifest = alone(signum, beta=0.5)
    manifest["groups"] = [{"match": "w", "nesterov": True, "weight_decay": 0.1}]
    assert read_manifest("m.yaml") == read_manifest(manifest)


def test_a_loaded_rule_refuses_a_switch_that_it_has_no_graph_for():
    loaded = pickle.loads(pickle.dumps(row_normed))
    assert read_manifest(alone(loaded)) == read_manifest(alone(row_normed))
    with pytest.raises(OptgraphError, match="passes: .*saved without a graph for passes=7"):
        read_manifest(alone(loaded, passes=7))


def test_a_rule_of_a_notebook_is_pickled_and_copied_as_its_graph():
    rule = with_sign("-1")
    for twin in (pickle.loads(pickle.dumps(rule)), copy.deepcopy(rule)):
        assert twin.formula == rule.formula and twin.defaults() == {"lr": 0.1, "flag": False}
        assert read_manifest(alone(twin, flag=True)) == read_manifest(alone(rule, flag=True))
    assert pickle.loads(pickle.dumps(optimizers.find("adamw"))) is optimizers.find("adamw")


def test_a_groups_definition_is_like_a_built_ins():
    definition = optimizers.of_group(read_manifest(MANIFEST).groups[-1])
    assert type(definition) is type(optimizers.find("lion"))
    assert (definition.formula, definition.settings) == (signum.formula, signum.settings)
    assert definition.slots["m"].holds == "mean" and not definition.sums_tensors


def test_two_rules_of_one_name_do_not_pass_for_each_other():
    first, second = with_sign("-1"), with_sign("2")
    assert first.formula != second.formula
    assert first.formula == with_sign("-1", lr=0.5).formula
    bound(alone(first), "reference")[1].save("record.safetensors")
    with pytest.raises(OptgraphError, match="the optimizer was mine@.*, and is mine@"):
        bound(alone(second), "reference")[1].load("record.safetensors")


def test_bare_graphs_serve_in_groups_too():
    graphs = [
        custom.trace(lambda param, k: {"param": param + k}),
        custom.trace(lambda param, k: {"param": param * k}),
    ]
    listed = {"hyperparameters": {"k": 1}}
    manifest = {
        "parameters": {"sum": [2], "product": [2], "other": [2]},
        "optimizer": {"kind": "sgd", "lr": 1},
        "groups": [
            {"match": "sum", "kind": "custom", "graph": graphs[0], "k": 3} | listed,
            {"match": "product", "graph": graphs[1], "hyperparameters": {"k": 5}},
        ],
    }
    params = {name: np.full(2, 2, np.float32) for name in manifest["parameters"]}
    program = compiled(manifest)
    program.bind(params, backend="onnxruntime").step({k: np.ones(2, "f4") for k in params})
    assert [x[0] for x in params.values()] == [5, 10, 1]
    assert len({group.rule.kind for group in spec_of(program).groups}) == 3


def test_rules_compose_as_functions():
    @custom.rule
    def careful(param, grad, m=custom.state(), lr=0.5):
        inner = signum(param, grad, m=m, lr=lr, beta=0.5)
        return inner | {"param": param - custom.cautious(param - inner["param"], grad)}

    param = np.zeros(4, np.float32)
    state = compiled(alone(careful, [4])).bind({"w": param}, backend="onnxruntime")
    state.step({"w": np.array([4, 4, -4, 4], "f4")})
    state.step({"w": np.array([1, -1, 1, -1], "f4")})
    # In the second step only the first element agrees with its gradient.
    assert param.tolist() == [-2.5, -0.5, 0.5, -0.5]


@pytest.mark.parametrize(("moments", "dtype"), [("8bit", "int8"), ("bfloat16", "bfloat16")])
def test_a_state_that_holds_an_average_may_be_compact(moments, dtype):
    manifest = alone(signum, [67, 71]) | {"precision": {"moments": moments}}
    results = []
    for backend in ("onnxruntime", "reference"):
        program, state = bound(manifest, backend)
        state.step(random_grads(program, 0))
        results.append(contents(state))
    assert results[0]["slot/m/w"].dtype.name == dtype
    assert_close(results[0]["param/w"], results[1]["param/w"])
    with pytest.raises(OptgraphError, match="cannot hold 'm'.*holds="):
        read_manifest(alone(with_sign("1"), [67, 71]) | {"precision": {"moments": "8bit"}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 1}, "optimizer.beta: must be at least 0 and below 1"),
        ({"lr": -1}, "optimizer.lr: must be at least 0"),
        ({"bta": 0.5}, "optimizer.bta: is not among .*did you mean 'beta'"),
        ({"eps": 0.5}, "optimizer.eps: is not among .*it has lr, beta, passes"),
        ({"passes": 1.5}, "optimizer.passes: expected a whole number"),
        ({"row_states": ["squares"]}, "optimizer.row_states: goes only with"),
    ],
)
def test_a_wrong_setting_is_refused_at_its_key(settings, message):
    with pytest.raises(OptgraphError, match=message):
        read_manifest(alone(row_normed, **settings))


@pytest.mark.parametrize("key", ["kind", "graph"])
def test_a_plain_function_is_told_to_take_the_decorator(key):
    function = in_a_notebook("\ndef mine(param, grad): pass")
    manifest = {"parameters": {"w": [2]}, "optimizer": {"kind": "custom"} | {key: function}}
    with pytest.raises(OptgraphError, match="<cell>:2: the rule mine: .*write @custom.rule"):
        read_manifest(manifest)


STATE, ONE, ALL = "custom.state()", "custom.state(())", "custom.state((), overall=True)"


@pytest.mark.parametrize(
    ("arguments", "line", "result", "message"),
    [
        ("m", "", "{}", r"1: .*'m' has no default; write m=custom.state\(\)"),
        ("m=None", "", "{}", r"1: .*write m=custom.state\(\)"),
        ("m=[0]", "", "{}", r"1: .*'m' is a list.*write m=custom.state\(\)"),
        ("m=custom.state", "", "{}", "1: .*lacks the call's brackets"),
        ("m=custom.state(('rows', 0))", "", "{}", "1: .*'m': the shape .* is not supported"),
        ("m=custom.state(('rows', 1))", "", "{}", r"1: .*write @custom.rule\(matrix=True\)"),
        ("m=custom.state(start='identity')", "", "{}", r"1: .*write @custom.rule\(matrix=True\)"),
        ("m=custom.state(start='eye')", "", "{}", '1: .*a finite number, "param" or "identity"'),
        ("k=1", "custom.qr(grad)", "{}", "3: qr takes a matrix; give the rule matrix=True"),
        ("m=custom.state(holds='sum')", "", "{}", "1: .*holds must be"),
        ("betas=(0.9, 1)", "", "{}", "1: .*the default of 'betas' must be at least 0 and below 1"),
        ("clip_value=1.0", "", "{}", "1: .*'clip_value' is taken"),
        ("step=1", "", "{}", "1: .*'step' is given by the step"),
        ("**more", "", "{}", "1: .*list each argument plainly"),
        ("lr=1", "", "param", '1: .*it returns a symbol; write return {"param": ...}'),
        (f"m={STATE}", "", "{'param': param}", "1: .*does not return 'm'"),
        ("m=0.0", "", "{'param': param, 'm': m}", r"1: .*'m' is no state.*m=custom.state\(\)"),
        (f"m={ONE}", "", "{'param': param, 'm': grad}", "1: .*'m': expected a scalar"),
        ("lr=1", "x = 1 if grad > 0 else 2", "{}", r"3: .*cannot branch.*custom.where"),
        ("k=1", "x = 1 if k else 2", "{}", "3: .*declare the argument as a switch"),
        ("k=1", "range(k)", "{}", r"3: .*custom.fixed\(value\)"),
        ("k=1", "grad.max()", "{}", "3: .*maximum and minimum are not supported"),
        ("k=1", "custom.maximum(grad)", "{}", "3: .*maximum and minimum are not supported"),
        ("k=1", "custom.total(k)", "{}", "3: .*a scalar already"),
        (
            f"v={ONE}",
            "v = custom.total(grad / custom.total(param))",
            "{'param': param, 'v': v}",
            "3: a sum that a scalar state .* must be of element-wise values",
        ),
        (
            "k=1",
            "x = custom.overall(custom.overall(custom.total(grad)))",
            "{'param': param * x}",
            "3: one sum over all tensors cannot depend on another",
        ),
        (
            f"v={ALL}",
            "v = v + custom.total(grad)",
            "{'param': param, 'v': v}",
            r"3: 'v' is one number for all tensors.*custom.overall\(x\)",
        ),
    ],
)
def test_a_mistake_gets_its_line_and_a_remedy(arguments, line, result, message):
    if "lr=" not in arguments and "*" not in arguments:
        arguments += ", lr=1"
    source = f"@custom.rule\ndef mine(param, grad, {arguments}):\n    {line}\n    return {result}"
    with pytest.raises(OptgraphError, match=f"^<cell>:{message}"):
        read_manifest(alone(in_a_notebook(source)))


def test_the_guide_shows_our_own_lion():
    source = inspect.getsource(optimizers.find("lion").function.function)
    assert f"```python\n{source}```" in (ROOT / "docs/guides/rules.md").read_text()


def as_files():
    """`MANIFEST` as JSON can hold it, with each rule in a file."""

    def with_file(section):
        rule = section["kind"]
        if isinstance(rule, str):
            return section
        rule.save(path := Path(f"{rule.name}.onnx").absolute())
        return section | {"kind": "custom", "graph": str(path)}

    read_manifest(MANIFEST)  # A file holds the values of switches that have been used.
    groups = list(map(with_file, MANIFEST["groups"]))
    return MANIFEST | {"optimizer": with_file(MANIFEST["optimizer"]), "groups": groups}


def test_an_exported_library_steps_as_the_runtime_does():
    export(as_files(), "library", "--cpu", "native")
    program, state = bound(MANIFEST)
    host = Host("library", random_params(program))
    for step in range(2):
        for run in (host, state):
            run.step(random_grads(program, step))
    assert_identical(host.params, dict(state.params))


@pytest.mark.slow
def test_the_embedded_operator_steps_as_the_runtime_does():
    session, _ = embedded(as_files())
    program, state = bound(MANIFEST)
    held = contents(state)
    for step in range(2):
        grads = random_grads(program, step)
        session.run(None, held | {f"grad/{name}": grad for name, grad in grads.items()})
        state.step(grads)
    assert_identical(held, contents(state))


@pytest.mark.parametrize(
    ("arguments", "update", "message"),
    [
        ("eta=0.1", "eta * grad", "no argument `lr`"),
        ("lr=0.1, limit=float('inf')", "lr * grad", "'limit' has an infinite default"),
        ("lr=0.1", "lr * ~grad", "take conditions"),
        ("lr=0.1", "lr * ((grad > 0) & True)", "a Python bool cannot join"),
    ],
)
def test_what_would_mislead_is_refused_with_a_remedy(arguments, update, message):
    source = f"@custom.rule\ndef r(param, grad, {arguments}):\n    return {{'param': {update}}}"
    with pytest.raises(OptgraphError, match=message):
        read_manifest(alone(in_a_notebook(source)))


def test_states_may_have_the_names_of_a_graphs_own_values():
    @custom.rule
    def odd(param, grad, next_param=custom.state(), val_0=custom.state(), lr=1.0):
        return {"param": param - lr * next_param, "next_param": grad + val_0, "val_0": grad}

    state = compiled(alone(odd)).bind({"w": np.zeros((3, 4), "f")})
    for _ in range(3):
        state.step({"w": np.ones((3, 4), "f")})
    assert (state.params["w"] == -3).all()


def test_a_rule_whose_globals_have_changed_is_refused_until_it_is_made_again():
    factors = [1.0]

    @custom.rule
    def scaled(param, grad, lr=0.1):
        return {"param": param - factors[0] * lr * grad}

    first = read_manifest(alone(scaled)).optimizer
    factors[0] = 5.0
    with pytest.raises(OptgraphError, match=r"computes something else.*custom.rule\(scaled\)"):
        read_manifest(alone(scaled))
    assert read_manifest(alone(custom.rule(scaled))).optimizer != first
