"""A step in backward, for a model whose gradients are made on two streams."""

import pytest
import torch

import optgraph.torch
from optgraph.torch.backward import early_step as _early_step
from tests.cuda import frameworks, torch_extras
from tests.cuda.waiting import BUSY_CYCLES, IS_EMULATED, no_waiting

pytestmark = pytest.mark.gpu
SIZE = 1000


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    if IS_EMULATED:
        torch_extras.install(monkeypatch)


def delay():
    """The emulator needs none, since it runs a stream's work only when something waits for it."""
    if not IS_EMULATED:
        torch.cuda._sleep(BUSY_CYCLES // 5)


def copy_late(target, source):
    delay()
    if IS_EMULATED:
        frameworks.TORCH.copy(0, target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.copy_(source)


def hand_over(parameter):
    """As FSDP2 does, which calls the hooks itself, on a stream of its own."""
    for hook in parameter._post_accumulate_grad_hooks.values():
        hook(parameter)


def in_a_backward(function):
    root = torch.ones((), requires_grad=True)
    root.register_hook(lambda _: function())
    root.clone().backward()


@pytest.mark.parametrize("hazard", ["read too early", "freed too early"])
@pytest.mark.parametrize("moment", ["full bucket", "end of backward", "step"])
def test_a_gradient_from_another_stream_is_read_whole(monkeypatch, moment, hazard):
    if moment == "full bucket":
        monkeypatch.setattr(_early_step, "_BUCKET", 3 * SIZE)
    first, middle, last = (torch.nn.Parameter(torch.zeros(SIZE).cuda()) for _ in range(3))
    optimizer = optgraph.torch.SGD([first, middle, last], 1.0, in_backward=True)
    main, side, ones = torch.cuda.current_stream(), torch.cuda.Stream(), torch.ones(SIZE).cuda()

    def give_gradients():
        hand_over(first)
        with torch.cuda.stream(side):
            if hazard == "read too early":
                copy_late(middle.grad, ones)
            hand_over(middle)
        if hazard == "freed too early":
            delay()
        hand_over(last)

    # The first step makes the tables, which waits for the card.
    for _ in range(2):
        first.grad = last.grad = ones
        with torch.cuda.stream(side):
            middle.grad = torch.full([SIZE], float(hazard == "freed too early")).cuda()
        in_a_backward(give_gradients) if moment == "end of backward" else give_gradients()
        optimizer.step()
        if hazard == "freed too early":
            with torch.cuda.stream(side):
                torch.full([SIZE], torch.nan, device="cuda")
            side.synchronize()
        main.synchronize()
    assert first.tolist() == middle.tolist() == last.tolist() == [-2] * SIZE


def test_on_one_stream_nothing_is_awaited_or_held_back(monkeypatch):
    params = [torch.nn.Parameter(torch.zeros(SIZE).cuda()) for _ in range(2)]
    optimizer = optgraph.torch.SGD(params, 1.0, in_backward=True)
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", None)
    monkeypatch.setattr(torch.Tensor, "record_stream", None)
    monkeypatch.setattr(_early_step, "_BUCKET", SIZE)

    def step(grads):
        for parameter, grad in zip(params, grads, strict=True):
            parameter.grad = grad
            hand_over(parameter)
        optimizer.step()

    step(grads := [torch.ones(SIZE).cuda() for _ in params])
    with no_waiting():
        step(grads)
    assert [p.tolist() for p in params] == [[-2] * SIZE] * 2


def test_a_rate_on_the_card_that_changes_after_backward_is_noticed():
    weight, rate = torch.nn.Parameter(torch.zeros(SIZE).cuda()), torch.tensor(1.0).cuda()
    optimizer = optgraph.torch.SGD([weight], rate, in_backward=True)
    weight.grad = torch.ones(SIZE).cuda()
    in_a_backward(lambda: hand_over(weight))
    rate.fill_(0.25)
    with pytest.raises(optgraph.OptgraphError, match="changed between backward and step"):
        optimizer.step()
    rate.fill_(1.0)
    optimizer.step()
    assert weight.tolist() == [-1.0] * SIZE
