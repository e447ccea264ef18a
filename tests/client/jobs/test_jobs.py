"""Submitting jobs and following them. The oracle is the same calls, made from a client."""

import io
import re
import sys
import time

import ml_dtypes
import numpy as np
import pytest

import tapewire as tw
from tapewire_service.runtime.jobs import bursts, metric_log, runner
from tests.support import late_device, servers
from tests.support.jobs import (
    INT,
    assert_same_bits,
    counting,
    from_a_client,
    paused_at,
    summing,
    training,
)
from tests.support.servers import until


def test_a_job_gives_the_bits_of_a_clients_calls_and_outlasts_its_session(device_server, name):
    with tw.connect(device_server.url):
        metrics, weights = from_a_client(12)
    with paused_at(0) as gate:
        with tw.connect(device_server.url):
            step, x, state = training()
            tw.submit(name, step, x, steps=12, state=state)
            assert step.trace_count == 1
        gate.release()
        with tw.connect(device_server.url) as session:
            (job := tw.Job.open(name)).wait(60)
            assert (job.status, job.step, job.name) == ("done", 12, name)
            assert_same_bits((job.metrics(), tw.load(name)["w"]), (metrics, weights))
            assert name in session.list("jobs")
            job.delete()
            assert name not in session.list("jobs") and name in session.list("checkpoints")
            with pytest.raises(tw.NotFound, match="no job"):
                tw.Job.open(name)


def test_a_job_trains_with_an_optimizer_and_its_checkpoint_resumes_the_run(session, name):
    x = np.random.default_rng(0).standard_normal((4, 3), np.float32)

    def run(epoch, note):
        w, rng = tw.Variable(np.eye(3, dtype=np.float32)), tw.random.Generator(0)
        optimizer = tw.optim.AdamW(w, lr=lambda step: 0.1 / (step + 1))

        @tw.function
        def step():
            loss, slope = tw.value_and_grad(lambda w: np.sum(tw.nn.dropout(x, 0.3, rng) @ w))(w)
            optimizer.apply(slope)
            return loss

        return step, {"optimizer": optimizer, "rng": rng, "epoch": epoch, "note": note}

    with tw.autocast("bfloat16"):
        step, _ = run(0, "")
        expected = np.array(tw.numpy([step() for _ in range(8)]))
        step, state = run(3, "naïve")
        (job := tw.submit(name, step, steps=5, state=state)).wait(60)
        step, state = run(0, "")
        tw.restore(name, state)
        assert (state["epoch"], state["note"], int(state["optimizer"].step)) == (3, "naïve", 5)
        found = np.array([*job.metrics()["value"], *tw.numpy([step() for _ in range(3)])])
    assert_same_bits(found, expected)


def test_a_cancel_warns_if_the_state_could_not_be_saved(session, name):
    count, other = tw.Variable(0), tw.Variable(0)
    job = tw.submit(name, counting(count), state=[count, other])
    until(lambda: job.step > 0, 60)
    other.delete()
    session.sync()
    with pytest.warns(UserWarning, match="out of date.*has been deleted"):
        job.cancel()
    assert (job.status, int(tw.load(name)["0"])) == ("cancelled", 0)


@pytest.mark.parametrize("dots", [".", ".."])
def test_a_name_that_a_browser_could_not_ask_for_is_refused(session, dots):
    with pytest.raises(ValueError, match="browser"):
        tw.submit(dots, lambda: None)


def test_single_steps_give_the_same_bits_as_bursts(session, name, monkeypatch):
    monkeypatch.setattr(bursts, "suits", lambda *_: False)
    step, x, state = training()
    (job := tw.submit(name, step, x, steps=50)).wait(60)
    assert_same_bits((job.metrics(), state["w"]), from_a_client(50))


def test_variables_that_swap_or_share_a_value_stay_apart(session, name):
    a, b, c = (tw.Variable(np.full(2, x)) for x in (1, 2, 0))
    table = np.arange(2000).reshape(-1, 2)  # too large to be a constant in the def

    def step():
        old = a.copy()
        a.assign(b), b.assign(old), c.assign(old)
        return table[a[0], 1]

    (job := tw.submit(name, step, steps=5)).wait(60)
    c[0] = 9
    assert (a.tolist(), b.tolist(), c.tolist()) == ([2, 2], [1, 1], [9, 1])
    assert job.metrics()["value"].tolist() == [5, 3, 5, 3, 5]


def test_metrics_keep_their_paths_and_dtypes(device, name):
    count = tw.Variable(0)

    def step():
        n = count.assign_add(1)
        tw.print("step", n)
        return (n > 1, n.astype(ml_dtypes.bfloat16)), {"n": n, "rate": 0.5, "none": None}

    (job := tw.submit(name, step, steps=3)).wait(60)
    expected = {
        "0.0": np.array([False, True, True]),
        "0.1": np.array([1, 2, 3], ml_dtypes.bfloat16),
        "1.n": np.array([1, 2, 3]),
        "1.rate": np.full(3, 0.5),
    }
    assert_same_bits(job.metrics(), expected)
    assert job.printed == "step 1\nstep 2\nstep 3\n"


def test_no_steps_and_no_metrics(device, name):
    count = tw.Variable(0)

    def step():
        count.assign_add(1)

    (none := tw.submit(name, counting(count), steps=0)).wait(60)
    (silent := tw.submit(f"{name}/silent", step, steps=3)).wait(60)
    assert (none.step, none.metrics()["value"].tolist()) == (0, [])
    assert (silent.metrics(), silent.history()[0].tolist(), int(count)) == ({}, [1, 2, 3], 3)


def test_a_long_log_is_thinned_and_ends_with_the_latest_step(session, name, monkeypatch):
    assert metric_log.DENSE_STEPS >= 100_000
    monkeypatch.setattr(metric_log, "DENSE_STEPS", 100)
    monkeypatch.setattr("tapewire_service.api.stream.jobs.CHUNK_BYTES", 1600)  # several pages
    (job := tw.submit(name, counting(tw.Variable(0)), steps=2345)).wait(60)
    steps, metrics = job.history()
    kept = [*range(1, 101), *range(110, 1001, 10), *range(1100, 2301, 100), 2345]
    assert steps.tolist() == metrics["value"].tolist() == kept
    job.delete()


@pytest.mark.exhaustive
def test_every_one_of_100_000_steps_is_logged(session, name):
    (job := tw.submit(name, counting(tw.Variable(0)), steps=100_025)).wait(100)
    assert job.metrics()["value"].tolist() == [*range(1, 100_001), 100_010, 100_020, 100_025]


def fails_in_its_eighth_step(name):
    count, total, table = tw.Variable(0), tw.Variable(0), tw.asarray(np.arange(7) * 10)

    def step():
        total.assign_add(1)
        return table[count.assign_add(1) - 1]

    job = tw.submit(name, step, steps=1000, state={"total": total})
    with pytest.raises(IndexError, match=r"(?s)after 7 step.*test_jobs.py:\d+: return table\["):
        job.wait(60)
    assert (job.status, job.step, int(count), int(tw.load(name)["total"])) == ("failed", 7, 7, 7)
    assert job.metrics()["value"].tolist() == [0, 10, 20, 30, 40, 50, 60]


def fails_on_its_third_item(name):
    feed, total, table = tw.Feed(name, INT), tw.Variable(0), tw.asarray(np.arange(7) * 10)
    for item in (1, 2, 99, 3, 4, 5):
        feed.enqueue(item)
    job = tw.submit(name, lambda: total.assign_add(table[feed.dequeue()]) * 1)
    with pytest.raises(IndexError):
        job.wait(60)
    feed.close()
    assert (job.metrics()["value"].tolist(), int(total)) == ([10, 30], 30)
    assert [int(x) for x in feed] == [3, 4, 5]


@pytest.mark.parametrize("scenario", [fails_in_its_eighth_step, fails_on_its_third_item])
def test_a_failing_step_stops_the_job_and_changes_nothing(device, name, scenario):
    scenario(name)


@pytest.mark.exhaustive
def test_so_it_does_on_a_device_that_reports_failures_late(cache_dir):
    with late_device.served(cache_dir) as server, tw.connect(server.url):
        fails_in_its_eighth_step("a")
        fails_on_its_third_item("b")


@pytest.mark.cluster
def test_and_on_a_cluster(servers_by_kind, name):
    with tw.connect(servers_by_kind("ray").url):
        fails_in_its_eighth_step(f"{name}-a")
        fails_on_its_third_item(f"{name}-b")


def test_check_numerics_holds_for_the_job(session, name):
    x = tw.Variable(2.0)
    with tw.check_numerics():
        job = tw.submit(name, lambda: np.sqrt(x.assign_sub(1)))
    with pytest.raises(tw.NumericsError, match=r"np\.sqrt"):
        job.wait(60)
    assert job.metrics()["value"].tolist() == [1, 0]


def test_a_job_runs_until_its_feed_closes_and_may_fill_another(device, name):
    items, sums, total = tw.Feed(name, INT, 2), tw.Feed(f"{name}-sums", INT), tw.Variable(0)

    def step():
        sums.enqueue(total.assign_add(items.dequeue()))
        return total * 1

    job = tw.submit(name, step, steps=100)
    items.fill(range(6)).result(60)
    job.wait(60)
    assert job.status == "done"
    assert job.metrics()["value"].tolist() == sums.dequeue_many(6).tolist() == [0, 1, 3, 6, 10, 15]


def test_a_failed_producer_or_a_deleted_variable_fails_the_job(session, name):
    def items():
        yield 1
        raise OSError("no disk")

    feed, total = tw.Feed(name, INT), tw.Variable(0)
    job = tw.submit(name, summing(total, feed))
    assert isinstance(feed.fill(items()).exception(60), OSError)
    with pytest.raises(tw.Cancelled, match=r"failed after 1 step.*no disk"):
        job.wait(60)
    assert job.status == "failed"
    job.delete()
    job = tw.submit(name, counting(total), state=total)
    total.delete()
    with pytest.raises(tw.NotFound, match="deleted or replaced; and its last state could not"):
        job.wait(60)


def test_an_endless_job_shares_its_variables_until_it_is_cancelled(device, name):
    count, stride = tw.Variable(0), tw.Variable(1)
    job = tw.submit(name, lambda: count.assign_add(stride) * 1, state={"count": count})
    until(lambda: job.step > 0, 60)
    with pytest.raises(tw.DeadlineExceeded, match="still running"):
        job.wait(0)
    stride.assign(0)
    last = int(count)
    job.cancel(), job.cancel()
    assert job.status == "cancelled" and job.step >= last > 0
    assert job.metrics()["value"][-1] == int(count) == int(tw.load(name)["count"]) == last
    with pytest.raises(tw.Cancelled, match="cancelled it"):
        job.wait()


def test_an_endless_step_is_undone_by_a_cancel(session, name):
    count = tw.Variable(0)
    job = tw.submit(name, lambda: tw.while_loop(lambda x: x > 0, abs, count.assign_add(1) * 1))
    until(lambda: job.status == "running", 60)
    job.delete()
    assert int(count) == 0


def test_the_checkpoint_is_written_at_first_and_as_the_job_runs(session, name, monkeypatch):
    monkeypatch.setattr(runner, "CHECKPOINT_PERIOD", 0)
    monkeypatch.setattr(runner, "_DUTY", 1e9)
    with paused_at(0, 3) as gate:
        count = tw.Variable(0)
        job = tw.submit(name, counting(count), state=count)
        assert int(tw.load(name)["value"]) == 0
        gate.release()
        until(lambda: int(tw.load(name)["value"]) == 3)
        assert job.status == "running"
        job.delete()


def test_each_component_of_a_parallel_device_has_its_own_metric(pair, name):
    with pair:
        count = tw.Variable(0)
    x = pair.pack([np.int64(1), np.int64(10)])
    (job := tw.submit(name, lambda: x * count.assign_add(tw.all_reduce(x)), steps=2)).wait(60)
    assert tw.tree.map(np.ndarray.tolist, job.metrics()) == {
        "value@0": [11, 22],
        "value@1": [110, 220],
    }


def test_a_step_that_needs_its_python_is_refused_with_the_reason(session, name):
    class Optimizer:
        t = 0

        def step(self):
            self.t += 1
            return w * self.t

    w, plain, host = tw.Variable(1.0), tw.asarray(np.ones(2)), np.ones(2)
    optimizer, rng, items, losses = Optimizer(), np.random.default_rng(0), iter(range(9)), []

    def stores(box):
        box["last"] = w * 2

    def in_place(x):
        x += w

    for step, arguments, reason in [
        (lambda: w * rng.random(), (), "draws host random numbers.*\n.*tw.random.Generator"),
        (lambda: w * next(items), (), "uses the iterator"),
        (lambda: w * time.time(), (), "a clock"),
        (optimizer.step, (), r"changes `self\.t`.*tw.Variable"),
        (lambda: losses.append(w * 2), (), "changes `losses`"),
        (stores, ({"last": plain},), "stores to a list, a dict"),
        (in_place, (plain,), "changes `x` in place"),
        (in_place, (host,), "changes `x` in place"),
    ]:
        with pytest.raises(tw.TraceError, match=f"needs it on each call, as it .*{reason}"):
            tw.submit(name, step, *arguments)
    assert (optimizer.t, losses, host.tolist()) == (0, [], [1, 1])
    assert name not in session.list("jobs")


def test_numbers_that_have_changed_between_calls_stay_as_they_are_at_submission(session, name):
    total, settings = tw.Variable(0.0), {"gain": 1.0}
    step = tw.function(lambda x: (total.assign_add(x * settings["gain"]) * 1, x + 1))
    for x in (1.0, 2.0, 3.0):
        settings["gain"] = x
        step(x)
    settings["gain"] = 10.0
    (job := tw.submit(name, step, 5.0, steps=2)).wait(60)
    assert tw.tree.map(np.ndarray.tolist, job.metrics()) == {"0": [64, 114], "1": [6, 6]}


def test_bad_submissions_leave_the_old_job_and_checkpoint(session, name):
    count = tw.Variable(0)
    step = counting(count)
    tw.submit(name, step, steps=2, state=count).wait(60)
    count.assign(7)
    for arguments, options, words in [
        ((name, step), {"state": count}, "exists; delete it"),
        (("", step), {}, "a job's name must be"),
        (("a/metrics", step), {}, "cannot end in /metrics"),
        (("a", step), {"steps": -1}, "from 0 up to"),
        (("a", step), {"steps": 1e3}, "an int or None"),
        (("a", count + 1), {}, "takes the step function itself, not a Tensor"),
        (("a", lambda x: x, tw.TensorSpec((), "int64")), {}, "needs values"),
        (("a", lambda: {"v": count + np.ones(2)}), {}, r"'v' is float64\[2\]"),
        (("a", lambda: count * 1j), {}, "real numbers"),
        (("a", lambda: "text"), {}, "'value' is a str"),
        (("a", lambda: {"a.b": count, "a": {"b": count}}), {}, "two numbers as 'a.b'"),
        (("a", lambda: [count] * 257), {}, "at most 256"),
    ]:
        with pytest.raises(tw.Error, match=words):
            tw.submit(*arguments, **options)
    assert (tw.Job.open(name).step, int(tw.load(name)["value"])) == (2, 2)
    assert "a" not in session.list("jobs")


def test_wait_draws_a_bar_only_in_a_terminal(session, name, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    count = tw.Variable(0)
    job = tw.submit(f"[red]{name}", lambda: {"[/n]": count.assign_add(1) * 1}, steps=3)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    screens = Terminal(), io.StringIO()
    for screen in screens:
        monkeypatch.setattr(sys, "stderr", screen)
        job.wait(60)
    text = re.sub(r"\x1b\[[\d;?]*\w", "", screens[0].getvalue())
    assert re.search(rf"\[red\]{name} .* 3/3 .*\[/n\] 3", text) and not screens[1].getvalue()


@pytest.mark.exhaustive
def test_the_embedded_server_warns_that_the_job_ends_with_the_script():
    code = """
import tapewire as tw
count = tw.Variable(0)
tw.submit("short", lambda: count.assign_add(1) * 1, steps=3, state=count).wait()
print(tw.load("short")["value"])
tw.submit("endless", lambda: count.assign_add(1) * 1)
"""
    done = servers.run_python(code, warnings="default", TAPEWIRE_DEVICES="cpu:0")
    assert (done.returncode, done.stdout) == (0, "3\n")
    assert "<string>:6: UserWarning: the job 'endless' is on the embedded server" in done.stderr
