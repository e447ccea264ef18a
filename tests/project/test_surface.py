"""The public surface changes only on purpose."""

import inspect

import tapewire as tw

NAMES = """
Cancelled DeadlineExceeded Error Feed FeedClosed GradientTape InvalidArgument NotFound
ResourceExhausted Session SessionLost Tensor TensorSpec TraceError Unauthenticated Unavailable
Variable asarray connect device function grad numpy stop_gradient tree value_and_grad vjp wait
checkpoint cond custom_gradient dynamic_slice scan while_loop
NumericsError check_numerics print random load restore save ParallelDevice all_gather all_reduce
export profile
"""


def test_the_exports():
    assert sorted(tw.__all__) == sorted(NAMES.split())
    assert tw.tree.__all__ == ["leaves", "map"]
    assert all(inspect.getdoc(getattr(tw, name)) for name in tw.__all__)
