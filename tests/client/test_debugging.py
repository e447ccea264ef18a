import numpy as np
import pytest

import tapewire as tw
from tests.support.oracles import assert_same, line_of
from tests.support.rest import ok

WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, tw.function], ids=["untraced", "traced"])


def model(x):
    shifted = x - 1
    root = np.sqrt(shifted)
    return (root * root).sum()


@WRAPS
def test_the_first_nan_names_its_line_and_the_forward_pass(device, wrap):
    f, x = wrap(model), tw.asarray([2.0, 0.0])
    assert np.isnan(f(x).numpy())
    with tw.check_numerics():
        assert_same(f(x + 1), 2.0)
        with pytest.raises(tw.NumericsError, match="forward") as caught:
            f(x).numpy()
    assert line_of(model, "np.sqrt") in str(caught.value)
    assert np.isnan(f(x).numpy())


def angle(x):
    doubled = x * 2
    turned = np.arctan2(doubled, doubled)
    return turned.sum()


@WRAPS
@pytest.mark.parametrize("inner", [lambda f: f, tw.function], ids=["ops", "def"])
def test_a_nan_in_a_gradient_names_its_line_and_the_backward_pass(session, wrap, inner):
    with tw.check_numerics(), pytest.raises(tw.NumericsError, match="backward") as caught:
        wrap(tw.grad(inner(angle)))(np.zeros(2)).numpy()
    assert line_of(angle, "np.arctan2") in str(caught.value)


def test_a_check_inside_a_function_and_a_loop_changes_no_variable(session):
    v = tw.Variable(1.0)

    @tw.function
    def f(x):
        unchecked = np.log(-x)
        with tw.check_numerics():
            v.assign(tw.scan(lambda c, _: (np.log(c), None), x, None, 3)[0])
        return unchecked

    assert np.isnan(f(np.array(np.e**np.e)).numpy())
    f(np.array(2.0))
    with pytest.raises(tw.NumericsError) as caught:
        session.sync()
    assert line_of(f, "tw.scan") in str(caught.value)
    assert_same(v + 1, 1.0)


def test_print_shows_values_each_time_the_server_gets_there(device, capsys):
    def total(x):
        tw.print("start", {"x": x}, "{} 100%")

        def step(c, v):
            tw.cond(v > 1, lambda: tw.print(v, c, sep="+", end="; "), lambda: None)
            return c * v, None

        return tw.scan(step, 1.0, x)[0]

    f = tw.function(tw.grad(total))
    f(np.arange(1.0, 4)), f(np.ones(3))
    device.sync()
    tw.print("end", [tw.asarray([1, 2])])
    assert capsys.readouterr().out == (
        "start {'x': [1. 2. 3.]} {} 100%\n2.0+1.0; 3.0+2.0; "
        "start {'x': [1. 1. 1.]} {} 100%\nend [[1 2]]\n"
    )


def test_rest_returns_what_was_printed(http):
    text = tw.function(lambda x: tw.print("x is", x)).trace(np.array(1)).definition.to_json()
    key = ok(http.post("/v1/functions", content=text))["id"]
    assert (
        ok(http.post(f"/v1/functions/{key}/call", json={"inputs": {"x": 7}}))["printed"]
        == "x is 7\n"
    )
