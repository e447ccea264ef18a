import numpy as np
import pytest

import tapewire as tw
from tests.support.oracles import assert_same

pytestmark = pytest.mark.ecosystem


@pytest.fixture(autouse=True)
def _frameworks(session):
    global torch, wrap
    import torch

    from tapewire.bridges.torch import wrap

    torch.manual_seed(0)


def layer(params, x, scale=2):
    h = np.tanh(x @ params["w"]) * scale
    return {"h": h, "best": abs(h).argmax(1), "total": np.exp(h).sum()}


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_gradcheck_to_the_second_order(dtype):
    w, x = (
        torch.randn(s, dtype=getattr(torch, dtype)).div(3).requires_grad_()
        for s in [(3, 2), (4, 3)]
    )
    remote = wrap(layer)

    def f(w, x):
        found = remote({"w": w}, x, scale=1.5)
        return found["h"], found["total"]

    assert_same(f(w, x)[0].detach().numpy(), (torch.tanh(x @ w) * 1.5).detach().numpy())
    assert torch.autograd.gradcheck(f, (w, x)) and torch.autograd.gradgradcheck(f, (w, x))
    assert torch.autograd.gradcheck(f, (w.detach(), x)) and torch.autograd.gradcheck(
        lambda w: f(w, w.T), (w,)
    )


def test_it_trains_inside_a_local_model_as_a_local_layer_does():
    def train(middle):
        torch.manual_seed(0)
        first, w = torch.nn.Linear(5, 3), torch.nn.Parameter(torch.randn(3, 2))
        optimizer, x = torch.optim.Adam([*first.parameters(), w], 0.05), torch.randn(8, 5)
        for _ in range(10):
            optimizer.zero_grad()
            (middle(first(x), w) - 0.5).square().mean().backward()
            optimizer.step()
        return [p.detach().numpy() for p in (first.weight, w)]

    assert_same(train(wrap(lambda h, w: np.tanh(h @ w))), train(lambda h, w: torch.tanh(h @ w)), 64)


def test_backward_does_not_repeat_the_forward_pass_and_the_graph_holds_the_tape(session):
    rng, x = tw.random.Generator(0), torch.ones(1000, requires_grad=True)
    dropout = wrap(lambda x: x * (rng.random(1000) < 0.5))
    base = session.stats()["live_bytes"]
    y = dropout(x)
    y.sum().backward(retain_graph=True)
    assert torch.equal(x.grad, y.detach()) and session.stats()["tapes"] == 1
    y.sum().backward()
    assert (session.stats()["tapes"], session.stats()["live_bytes"]) == (0, base)
    y = dropout(x)
    del y
    with torch.no_grad():
        kept = dropout(x)
    assert (session.stats()["tapes"], session.stats()["live_bytes"], kept.requires_grad) == (
        0,
        base,
        False,
    )


def test_torch_tensors_are_inputs():
    x, double = torch.arange(6.0).reshape(2, 3).T, tw.function(lambda x: 2 * x)
    ones = tw.asarray(np.ones((3, 2), "f4"))
    for _ in range(2):
        assert_same((double(x), tw.asarray(x), ones * x), (2 * x.numpy(), x.numpy(), x.numpy()))
        x += 1
    assert wrap(double)(x.bfloat16()).equal(2 * x.bfloat16())
    assert torch.from_dlpack(double(x)).equal(2 * x)
    with pytest.raises(ValueError, match="detach"):
        double(x.requires_grad_())
    with pytest.raises(TypeError, match="cannot change its arguments"):
        wrap(lambda x: np.negative(x, out=x))(x)


def test_a_captured_parameter_is_neither_cut_off_nor_stale():
    linear, x = torch.nn.Linear(2, 1), torch.ones(1, 2)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(ValueError, match="make it an argument"):
            wrap(lambda x: x @ linear.weight.T)(x)
    frozen = wrap(lambda x: x * linear.weight.detach())
    for _ in range(2):
        assert frozen(x).equal(linear.weight)
        linear.weight.data += 1
