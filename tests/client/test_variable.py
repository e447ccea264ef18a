import copy
import threading

import numpy as np
import pytest

import tapewire as tw
from tests.support.oracles import assert_same


def test_every_way_to_assign(device):
    v = same = tw.Variable(np.zeros(3, np.float32))
    v.assign([1, 2, 3]).assign_add(np.ones(3)).assign_sub(0.5)
    v += 1
    v -= tw.asarray(np.float32(2))
    v[0] = 7
    v[1:] *= 2
    assert v is same
    assert_same(v, np.array([7, 3, 5], np.float32))


def test_a_scalar_variable_changes_in_place(session):
    v = same = tw.Variable(1)
    v += 2
    assert int(same) == 3


def test_reads_and_writes_keep_program_order(device):
    v = tw.Variable(5)

    @tw.function
    def bump():
        before = v + 0
        v.assign_add(1)
        return before, v

    assert tw.numpy([bump(), bump()]) == [(5, 6), (6, 7)]


@pytest.mark.parametrize(("value", "kind"), [(np.zeros(4, int), ValueError), (0.5, TypeError)])
def test_its_dtype_and_shape_never_change(session, value, kind):
    v = tw.Variable(np.zeros(3, int))
    with pytest.raises(kind):
        v.assign(value)


def test_a_variable_argument_is_passed_by_reference(session):
    add = tw.function(lambda a, b: (a.assign_add(1), b.assign_add(a))[:0])
    u, v = tw.Variable(0), tw.Variable(10)
    add(u, v), add(v, v)
    assert (int(u), int(v)) == (1, 24)


def test_a_failed_call_changes_no_variable(device):
    u, v = tw.Variable(0.0), tw.Variable(0.0)

    @tw.function
    def update(x, i):
        u.assign_add(1)
        v.assign_add(x[i])

    update(np.ones(2), np.array(2))
    with pytest.raises(IndexError):
        u.numpy()
    assert (float(u), float(v)) == (0, 0)


def test_a_named_variable_outlives_its_session(server, name):
    with tw.connect(server.url):
        tw.Variable([1.0, 2.0], name=name, trainable=False).assign_add(1)
    with tw.connect(server.url) as session:
        v = tw.Variable.open(name)
        assert (v.tolist(), v.name, v.trainable) == ([2, 3], name, False)
        assert name in session.list("variables")
        with pytest.raises(tw.InvalidArgument, match="exists"):
            tw.Variable(0.0, name=name)
        with pytest.raises(tw.InvalidArgument, match=r"float64\[2\]"):
            tw.Variable(0.0, name=name, if_exists="open")
        assert tw.Variable([0.0, 0.0], name=name, if_exists="open").tolist() == [2, 3]
        new = tw.Variable(9, name=name, if_exists="replace")
        with pytest.raises(tw.NotFound, match="replaced"):
            v.numpy()
        new.delete()
        with pytest.raises(tw.NotFound):
            tw.Variable.open(name)


def test_two_objects_for_one_name_are_one_variable_in_a_trace(session, name):
    a, b = tw.Variable(1.0, name=name), tw.Variable.open(name)
    assert float(tw.function(lambda: (a.assign(5.0), b * 2)[1])()) == 10


def test_updates_from_many_sessions_are_atomic(server, session, name):
    total = tw.Variable(0, name=name)
    sessions = [(tw.connect(server.url), tw.Variable.open(name)) for _ in range(4)]

    def work(own, v):
        with own:
            for _ in range(200):
                v.assign_add(1)

    threads = [threading.Thread(target=work, args=pair) for pair in sessions]
    [x.start() for x in threads], [x.join() for x in threads]
    assert int(total) == 800


def test_a_copy_is_another_variable(session):
    v = tw.Variable(1.0)
    other = copy.deepcopy({"v": v})["v"].assign(2.0)
    assert (float(v), float(other)) == (1, 2)


def test_creating_one_in_a_trace_is_refused(session):
    with pytest.raises(tw.TraceError, match="create a variable"):
        tw.function(lambda: tw.Variable(1.0))()


def test_setting_a_row_does_not_copy_the_variable(device):
    cache = tw.Variable(np.zeros((1000, 100)))

    @tw.function
    def put(i, row):
        cache[i] = row
        return cache[i - 1].sum()

    sums = [put(i, np.full(100, i + 1.0)) for i in range(5)]
    assert tw.numpy(sums) == [0, 100, 200, 300, 400]
    assert device.stats()["peak_bytes"] < 1.1 * cache.nbytes


def test_a_change_in_place_is_undone_on_failure_and_unseen_by_earlier_readers(device):
    v = tw.Variable(np.zeros((3, 2)))

    @tw.function
    def put(i, j):
        v[i] = 1
        v[:, 0] += 1
        v[[0, 0]] = 5
        v[j] += 1

    put(np.array(0), np.array(3))
    with pytest.raises(IndexError):
        device.sync()
    assert not v.numpy().any()
    for take in (tw.asarray, lambda v: v.reshape(-1)):
        before, expected = take(v), v.numpy()
        put(np.array(1), np.array(2))
        assert before.numpy().tobytes() == expected.tobytes() != v.numpy().tobytes()


def test_a_write_in_a_branch_or_a_scan_is_in_place_and_undone_on_failure(device):
    v = tw.Variable(np.zeros((1000, 100)))

    @tw.function
    def put(rows):
        tw.scan(
            lambda _, i: (tw.cond(i != 0, lambda: v.__setitem__(i, i), lambda: None), None),
            None,
            rows,
        )

    put(np.array([0, 1, 2])), put(np.array([3, 1000, 4]))
    with pytest.raises(IndexError):
        device.sync()
    assert device.stats()["peak_bytes"] < 1.1 * v.nbytes
    assert v.numpy()[:5, 0].tolist() == [0, 1, 2, 0, 0]
