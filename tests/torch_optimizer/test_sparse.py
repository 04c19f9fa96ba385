"""Sparse gradients from `nn.Embedding` and `nn.EmbeddingBag`, beside torch's own classes."""

import copy

import pytest
import torch
from torch import nn

import optgraph.torch
from optgraph import OptgraphError

ROWS, WIDTH = 300, 20


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(ROWS, WIDTH, padding_idx=0, sparse=True)
        self.items = nn.EmbeddingBag(ROWS, WIDTH, sparse=True)
        self.head = nn.Linear(WIDTH, 1)

    def tables(self):
        return [self.users.weight, self.items.weight]

    def forward(self, seed):
        """The loss on a batch. With the seed 3 the users are all padding, and name no row."""
        generator = torch.Generator().manual_seed(seed)
        ids = (torch.rand(32, 4, generator=generator) ** 3 * ROWS).long()
        users = self.users(ids[:, 0] * (seed != 3))
        return self.head(users + self.items(ids[:, 1:]).tanh()).square().mean()


def train(model, optimizers, steps, set_to_none=True):
    for step in steps:
        model.zero_grad(set_to_none)
        for micro_batch in [step, 100 + step][: 1 + (step % 3 == 1)]:
            model(micro_batch).backward()
        for optimizer in optimizers:
            optimizer.step()


def assert_same_weights(ours, theirs, **tolerances):
    tolerances = {"rtol": 1e-5, "atol": 1e-6} | tolerances
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerances)


# torch's Adagrad makes a sparse tensor without saying whether to check it.
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
FOLLOWED = [
    ("SparseAdam", {"lr": 0.01, "eps": 1e-4}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.01}),
    ("SGD", {"lr": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
]


@pytest.mark.parametrize(("name", "settings"), FOLLOWED)
def test_tables_follow_torchs_class_and_trade_state_with_it(name, settings):
    """One model keeps torch's class. The other changes sides at every third step."""
    ours, theirs = Recommender(), Recommender()
    followed = getattr(torch.optim, name)(theirs.tables(), **settings)
    optimizer = None
    for turn, module in enumerate([optgraph.torch, torch.optim, optgraph.torch]):
        last, optimizer = optimizer, getattr(module, name)(ours.tables(), **settings)
        if last:
            optimizer.load_state_dict(copy.deepcopy(last.state_dict()))
        steps = range(3 * turn, 3 * turn + 3)
        train(ours, [optimizer], steps, set_to_none=turn < 2)
        train(theirs, [followed], steps)
        assert_same_weights(ours, theirs)
    saved = optimizer.state_dict()["state"]
    for number, state in followed.state_dict()["state"].items():
        for key, value in state.items():
            expected = value.to_dense() if torch.is_tensor(value) else value
            assert type(saved[number][key]) is type(expected)
            torch.testing.assert_close(saved[number][key], expected)


def test_torchs_sparse_momentum_loads():
    ours, theirs = Recommender(), Recommender()
    optimizers = [torch.optim.SGD(x.tables(), 0.1, momentum=0.9) for x in (ours, theirs)]
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        train(model, [optimizer], range(2))
    saved, optimizers[0] = optimizers[0].state_dict(), optgraph.torch.SGD(ours.tables(), 0.1, 0.9)
    assert saved["state"][0]["momentum_buffer"].is_sparse
    optimizers[0].load_state_dict(saved)
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        train(model, [optimizer], range(2, 5))
    assert_same_weights(ours, theirs)


def whole_model_optimizer(model, **settings):
    groups = [
        {"params": model.head.parameters()},
        {"params": model.tables(), "kind": "sparse_adam"},
    ]
    return optgraph.torch.AdamW(groups, **settings)


def test_tables_and_a_dense_head_share_one_clip_and_one_average():
    ours, theirs = Recommender(), Recommender()
    optimizer = whole_model_optimizer(ours, max_grad_norm=0.5, ema_decay=0.8)
    followed = [
        torch.optim.AdamW(theirs.head.parameters()),
        torch.optim.SparseAdam(theirs.tables()),
    ]
    averaging = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    average = torch.optim.swa_utils.AveragedModel(theirs, multi_avg_fn=averaging)
    for step in range(6):
        train(ours, [optimizer], [step])
        train(theirs, [], [step])
        norm = torch.cat([p.grad.to_dense().ravel() for p in theirs.parameters()]).norm()
        assert optimizer.report.grad_norm == pytest.approx(norm.item(), 1e-5) and norm > 0.5
        for p in theirs.parameters():
            p.grad *= 0.5 / (norm + 1e-6)
        for one in followed:
            one.step()
        average.update_parameters(theirs)
    assert_same_weights(ours, theirs)
    with optimizer.ema.applied():
        assert_same_weights(ours, average.module)


@pytest.mark.parametrize("settings", [{}, {"skip_nonfinite": "tensor"}], ids=["plain", "skipping"])
def test_the_step_in_backward_has_the_ordinary_steps_bits(settings, monkeypatch):
    monkeypatch.setattr("optgraph.torch.backward.early_step._BUCKET", 1)
    early, ordinary = Recommender(), Recommender()
    optimizers = {
        model: whole_model_optimizer(model, in_backward=model is early, **settings)
        for model in (early, ordinary)
    }
    for step in range(5):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            model(step).backward()
            if model is early:
                is_unchanged = torch.equal(early.items.weight, ordinary.items.weight)
                assert not is_unchanged, "the table steps during backward"
            optimizer.step()
    assert_same_weights(early, ordinary, rtol=0, atol=0)


def test_a_table_may_turn_sparse_in_the_middle_of_a_stepping_backward(monkeypatch):
    """The table and the layer before it fill one bucket, and a bucket of dense layers follows."""
    monkeypatch.setattr("optgraph.torch.backward.early_step._BUCKET", 64)
    results = []
    for in_backward in (True, False):
        torch.manual_seed(0)
        layers, table = [nn.Linear(8, 8, bias=False) for _ in range(4)], nn.Embedding(5, 8)
        model = nn.ModuleList([*layers, table])
        optimizer = optgraph.torch.Adam(model.parameters(), in_backward=in_backward, norms=True)
        norms = []
        for table.sparse in (False, False, False, True, True, False, False, True):
            hidden = layers[2](layers[1](layers[0](torch.ones(2, 8))))
            layers[3](hidden + table(torch.tensor([1, 3]))).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            norms.append(dict(optimizer.report.norms))
        results.append((norms, [p.tolist() for p in model.parameters()]))
    assert results[0] == results[1]


def test_a_table_may_get_dense_gradients_between_sparse_ones():
    """The reference takes every gradient as rows, so a dense one names them all."""
    ours, theirs = Recommender(), Recommender()
    optimizer, followed = (
        optgraph.torch.SparseAdam(ours.tables()),
        torch.optim.SparseAdam(theirs.tables()),
    )
    for step, is_dense in enumerate([True, True, True, False, False, True, True, True, False]):
        for model in (ours, theirs):
            train(model, [], [step + 4])
        for mine, other in zip(ours.tables(), theirs.tables(), strict=True):
            if is_dense:
                mine.grad = mine.grad.to_dense()
                every_row = torch.arange(ROWS)[None]
                other.grad = torch.sparse_coo_tensor(every_row, other.grad.to_dense())
        optimizer.step()
        followed.step()
        assert_same_weights(ours, theirs)


def test_a_table_that_has_moved_is_followed_into_its_first_sparse_step():
    ours, theirs = Recommender(), Recommender()
    pairs = [
        (ours, optgraph.torch.SGD(ours.tables(), 0.1)),
        (theirs, torch.optim.SGD(theirs.tables(), 0.1)),
    ]
    for model, optimizer in pairs:
        for _ in range(2):
            for table in model.tables():
                table.data, table.grad = table.data.clone(), torch.ones_like(table)
            optimizer.step()
        train(model, [optimizer], range(2))
    assert_same_weights(ours, theirs)


def test_a_bad_gradient_changes_nothing():
    model = Recommender()
    optimizer = optgraph.torch.SparseAdam(model.named_parameters())
    train(model, [optimizer], range(2))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    values, shape = torch.ones(1, WIDTH), (ROWS, WIDTH)
    bad = {
        "'items.weight' has 300, but": torch.sparse_coo_tensor(
            [[ROWS]], values, shape, check_invariants=False
        ),
        "'items.weight' is sparse in 2 axes": torch.ones(shape).to_sparse(),
    }
    for message, gradient in bad.items():
        model.items.weight.grad = gradient
        with pytest.raises(OptgraphError, match=message):
            optimizer.step()
    after = model.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_another_layout_than_coo_is_refused_by_name():
    program = optgraph.compile({"parameters": {"table": [4, 2]}, "optimizer": "sgd"})
    state = program.bind({"table": torch.zeros(4, 2)}, backend="reference")
    with pytest.raises(OptgraphError, match="sparse_csr, but a sparse gradient must be COO"):
        state.step({"table": torch.ones(4, 2).to_sparse_csr()})


def test_a_matrix_rule_refuses_a_table_by_name():
    model = Recommender()
    optimizer = optgraph.torch.Muon([("users", model.users.weight)])
    with pytest.raises(OptgraphError, match="'users' cannot take a sparse gradient: the rule muon"):
        train(model, [optimizer], [0])
    assert_same_weights(model, Recommender(), rtol=0, atol=0)


def test_sparse_adam_goes_on_from_adams_state_unless_that_has_a_weight_decay():
    model = Recommender()
    train(model, [adam := optgraph.torch.Adam(model.tables())], range(2))
    (loaded := optgraph.torch.SparseAdam(model.tables())).load_state_dict(adam.state_dict())
    for table in model.tables():
        assert torch.equal(loaded.state[table]["exp_avg_sq"], adam.state[table]["exp_avg_sq"])
    with pytest.raises(OptgraphError, match="weight_decay"):
        loaded.load_state_dict(optgraph.torch.AdamW(model.tables()).state_dict())


def test_sparse_adam_refuses_the_settings_that_it_would_ignore():
    with pytest.raises(OptgraphError, match="SparseAdam does not support weight_decay; use Adam"):
        optgraph.torch.SparseAdam([{"params": Recommender().tables(), "weight_decay": 0.1}])


def test_a_manifest_may_declare_a_models_tables():
    declared, plain = Recommender(), Recommender()
    parameters = {
        n: {"shape": list(p.shape), "sparse": "head" not in n} for n, p in plain.named_parameters()
    }
    manifest = {"parameters": parameters, "optimizer": "sparse_adam"}
    optimizer = optgraph.torch.Optimizer(declared, manifest)
    assert "indices/users.weight" in [x.name for x in optimizer.program.model.graph.input]
    train(declared, [optimizer], range(4))
    train(plain, [undeclared := optgraph.torch.SparseAdam(plain.named_parameters())], range(4))
    assert "indices/users.weight" in [x.name for x in undeclared.program.model.graph.input]
    assert_same_weights(declared, plain, rtol=0, atol=0)


def test_grad_scaler_unscales_sparse_gradients():
    ours, theirs = Recommender(), Recommender()
    for model, module in ((ours, optgraph.torch), (theirs, torch.optim)):
        optimizer, scaler = module.SparseAdam(model.tables()), torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(step) * (float("inf") if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_weights(ours, theirs)
