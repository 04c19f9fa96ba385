"""Test `optgraph verify` on compiled steps with one operator, operand or constant changed.

A mutant must be found to differ, or be shown equivalent: by a proof or by a reason in `EXPLAINED`,
and by running it beside the original. No rewrite that keeps the meaning may be found to differ.

Usage: python tools/mutate.py [--sample N]
"""

import argparse
import collections
import random
import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

import optgraph
from optgraph.verify.equivalence import compare
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.running.execution import compare_by_running

STEPS = {
    "adamw": {
        "parameters": {"a": [3, 4], "b": [3, 4], "h": {"shape": [5], "dtype": "bfloat16"}},
        "optimizer": {"kind": "adamw"},
        "groups": [{"match": "h", "amsgrad": True, "cautious": True, "lr": 0.01}],
        "schedule": {"kind": "cosine", "warmup_steps": 10, "total_steps": 100},
        "clip": {"norm": 1},
        "ema": {"schedule": "warm"},
    },
    "sgd": {
        "parameters": {"a": [6], "s": []},
        "optimizer": {"kind": "sgd", "momentum": 0.9, "nesterov": True},
        "schedule": {"kind": "linear", "total_steps": 50},
        "clip": {"value": 0.5},
        "skip_nonfinite": True,
        "running_state": {"r": [2], "c": {"shape": [3], "momentum": "cumulative"}},
    },
}
OPERATORS = {
    "Add": ["Sub", "Mul"],
    "Sub": ["Add"],
    "Mul": ["Add", "Div"],
    "Div": ["Mul"],
    "Pow": ["Mul"],
    "Max": ["Min"],
    "Sqrt": ["Abs"],
    "Sin": ["Tanh"],
    "Abs": ["Identity"],
    "Neg": ["Identity"],
    "Not": ["Identity"],
    "And": ["Or"],
    "Or": ["And"],
    "Less": ["LessOrEqual", "Greater"],
    "Greater": ["GreaterOrEqual", "Less"],
    "GreaterOrEqual": ["Greater", "Less"],
    "Equal": ["GreaterOrEqual"],
    "ReduceSum": ["ReduceMean", "ReduceL1"],
}
# Mutants that are equivalent for a reason beyond the prover.
FINITE = "only whether the value is finite counts, and that stays the same"
START = "it changes the divisor only until the warm-up has ended, and the progress is 0 there"
SCALED = "it takes the mean of the scaled replicas, which is their mean"
EXPLAINED = {
    "adamw scalars.val_23: Less operand 0 to val_21": START,
    "sgd scalars.val_22: Less operand 0 to val_20": START,
    "adamw scalars.val_63: Less operand 0 to val_61": "a k below 0 copies, just as 0 does",
    "adamw scalars.val_28: Sub to Add": "sin(pi (1/2 - x)) = sin(pi (1/2 + x))",
    "adamw scalars.val_60: Equal to GreaterOrEqual": "a count rounded down is never above it",
    "adamw scalars.val_12: Abs operand 0 to val_11": FINITE,
    "sgd scalars.val_8: Abs operand 0 to val_7": FINITE,
    "sgd scalars.val_10: ReduceSum to ReduceMean": FINITE,
    "sgd replica_squares.val_2: ReduceSum to ReduceL1": FINITE,
    "sgd sweep_2.val_26: Sub operand 0 to val_22": SCALED,
    "sgd sweep_2.val_30: Where operand 1 to val_22": SCALED,
    "sgd sweep_2.val_17: Less to Greater": SCALED,
    "sgd replica_squares.val_3: Mul to Add": FINITE,
    "sgd replica_squares.val_4: ReduceSum operand 0 to val_2": FINITE,
    "sgd replica_squares.val_4: ReduceSum to ReduceMean": FINITE,
}


def nodes_of(model):
    for body in (model.graph, *model.functions):
        for index, node in enumerate(body.node):
            yield body, index, node


def variants(model, changes):
    """For each change that `changes` yields for a node: its label, and a copy with it made."""
    for body, index, node in nodes_of(model):
        for label, replacement in changes(body, index, node):
            changed = onnx.ModelProto.FromString(model.SerializeToString())
            target = next((f for f in changed.functions if f.name == body.name), changed.graph)
            nodes = [*body.node[:index], *replacement, *body.node[index + 1 :]]
            del target.node[:]
            target.node.extend(nodes)
            yield f"{body.name}.{node.output[0]}: {label}", changed


def edited(node, **fields):
    copy = onnx.NodeProto.FromString(node.SerializeToString())
    copy.op_type = fields.get("op", node.op_type)
    copy.input[:] = fields.get("inputs", node.input)
    return copy


def other_values(array):
    if array.dtype == bool:
        return [~array]
    if array.dtype.kind == "i":
        return [array + 1]
    return [np.where(np.isinf(array), 1e6, array + 1), np.where(array, array * 1.01, 1e-3)]


def mutations(body, index, node):
    for op in OPERATORS.get(node.op_type, ()):
        yield f"{node.op_type} to {op}", [edited(node, op=op)]
    inputs = list(node.input)
    if node.op_type in ("Sub", "Div", "Pow", "Where", "Concat") and len(set(inputs[-2:])) > 1:
        swapped = [*inputs[:-2], *inputs[:-3:-1]]
        yield f"{node.op_type} swapped", [edited(node, inputs=swapped)]
    earlier = [getattr(value, "name", value) for value in body.input]
    earlier += [name for other in body.node[:index] for name in other.output]
    for place, name in enumerate(inputs):
        # A neighbour often has the same type.
        if name in earlier and (other := earlier[earlier.index(name) - 1]) != name:
            replaced = [*inputs[:place], other, *inputs[place + 1 :]]
            yield f"{node.op_type} operand {place} to {other}", [edited(node, inputs=replaced)]
    if node.op_type == "Constant":
        array = numpy_helper.to_array(node.attribute[0].t)
        for value in other_values(array):
            tensor = numpy_helper.from_array(np.asarray(value, array.dtype))
            yield (
                f"{array} to {value}",
                [helper.make_node("Constant", [], node.output, value=tensor)],
            )


def initializer_mutants(model):
    for index, tensor in enumerate(model.graph.initializer):
        array = numpy_helper.to_array(tensor)
        if array.size:
            changed = onnx.ModelProto.FromString(model.SerializeToString())
            value = array.copy()
            value.flat[0] = other_values(array)[-1].flat[0]
            changed.graph.initializer[index].CopyFrom(numpy_helper.from_array(value, tensor.name))
            yield f"{tensor.name}: {array} to {value}", changed


def rewrites(body, index, node):
    def chain(*steps):
        """Each step's result is called t0, t1 and so on."""
        names = [*(f"t{number}" for number in range(len(steps) - 1)), node.output[0]]
        return [
            helper.make_node(op, args, [x]) for (op, *args), x in zip(steps, names, strict=True)
        ]

    op, inputs = node.op_type, list(node.input)
    a, b = [*inputs, None, None][:2]
    made = {other.output[0]: other for other in body.node[:index]}
    if op in ("Add", "Mul", "And"):
        yield f"{op} commuted", chain((op, b, a))
    if op == "Sub":
        yield "a - b as a + -b", chain(("Neg", b), ("Add", a, "t0"))
    if op == "Div":
        yield "a / b as a * (1 / b)", chain(("Reciprocal", b), ("Mul", a, "t0"))
    if op == "Where":
        yield "Where negated", chain(("Not", a), ("Where", "t0", inputs[2], b))
    if op == "Abs":
        yield "Abs as Max", chain(("Neg", a), ("Max", a, "t0"))
    if op == "Max":
        yield "Max through Min", chain(("Neg", a), ("Neg", b), ("Min", "t0", "t1"), ("Neg", "t2"))
    if op == "GreaterOrEqual":
        yield ">= as > or ==", chain(("Greater", a, b), ("Equal", a, b), ("Or", "t0", "t1"))
    if op in ("Add", "Mul") and a in made and made[a].op_type == op:
        x, y = made[a].input
        yield f"{op} reassociated", chain((op, y, b), (op, x, "t0"))
    if op == "Mul" and b in made and (inner := made[b].op_type) in ("Add", "Sub"):
        x, y = made[b].input
        yield "Mul distributed", chain(("Mul", a, x), ("Mul", a, y), (inner, "t0", "t1"))


def run(sample=None, show=print):
    """Returns the count of each outcome, and what went wrong."""
    counts, faults = collections.Counter(), []
    for step, manifest in STEPS.items():
        model = optgraph.compile(manifest, target="onnx").model
        original = Interface(model, step)
        kinds = {
            "mutant": [*variants(model, mutations), *initializer_mutants(model)],
            "rewrite": list(variants(model, rewrites)),
        }
        for kind, candidates in kinds.items():
            random.Random(0).shuffle(candidates)
            limit, done = sample and sample // (1 if kind == "mutant" else 3), 0
            for label, changed in candidates:
                if done == limit:
                    break
                label = f"{step} {label}"
                try:
                    other = Interface(changed, label)
                    result = compare(original, other)
                except optgraph.OptgraphError:
                    counts[kind, "refused as invalid"] += 1
                    continue
                done += 1
                counts[kind, result.verdict] += 1
                if result.verdict == "differs" and kind == "mutant":
                    continue
                if kind == "rewrite":
                    faults += [f"false alarm: {label}\n{result}"] * (result.verdict == "differs")
                    continue
                reason = "proved equal" if result.verdict == "proved" else EXPLAINED.get(label)
                if not reason or compare_by_running(original, other, 1).verdict == "differs":
                    faults.append(f"missed: {label} ({result.verdict})")
                show(f"survivor: {label}: {reason}")
    return counts, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="valid mutants of each step; by default all")
    counts, faults = run(parser.parse_args().sample)
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{count:5} {kind}s: {outcome}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
