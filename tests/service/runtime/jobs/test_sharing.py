"""Jobs under quotas and beside other work, and what one namespace sees of another's."""

import gc
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import tapewire as tw
from tapewire_service.runtime.jobs import runner
from tapewire_service.store.tokens import Tokens
from tests.support import cli, servers
from tests.support.jobs import INT, counting, paused_at, summing
from tests.support.rest import ok, refused
from tests.support.servers import until

MB = 10**6


@pytest.fixture(scope="module")
def lab():
    with servers.in_thread(devices="cpu:0") as server:
        yield server


@pytest.fixture
def user(lab, name):
    """A function that connects with a new token of these limits, and gives its HTTP client."""
    stack = []

    def connect(**limits):
        token = servers.create_token(lab.directory, f"{name}-{len(stack)}", **limits)
        stack.append((tw.connect(lab.url, token=token), http := servers.client(lab, token)))
        http.namespace = f"{name}-{len(stack) - 1}"
        return http

    yield connect
    for session, http in stack:
        http.close()
        with suppress(tw.SessionLost):  # some tests end it from the server's side
            session.close()


def waits_for(http, name):
    return ok(http.get(f"/v1/jobs/{name}"))["waiting_for"] or ""


def test_jobs_past_the_tokens_sessions_queue_and_the_oldest_starts_first(user):
    http = user(sessions=1)
    feed, total = tw.Feed("items", INT), tw.Variable(0)
    first = tw.submit("first", summing(total, feed), steps=1)
    later = [tw.submit(x, counting(total), steps=2) for x in ("z", "cancelled", "a")]
    until(lambda: waits_for(http, "first") == "items in the feed 'items'")
    assert [x.status for x in (first, *later)] == ["running", "queued", "queued", "queued"]
    assert waits_for(http, "z") == "its turn"
    usage = ok(http.get("/v1/status"))["namespaces"][http.namespace]
    assert (usage["running_jobs"], usage["queued_jobs"]) == (1, 3)
    later[1].cancel()
    feed.enqueue(10)
    later[2].wait(60)
    assert [x.metrics()["value"].tolist() for x in later] == [[11, 12], [], [13, 14]]


def test_a_job_that_does_not_fit_beside_another_queues_and_one_that_never_could_fails(user, lab):
    http = user(memory=3 * MB)
    feeds, rows = [tw.Feed(x, INT) for x in "abc"], tw.asarray(np.ones(100, np.int64))

    def submit(feed, columns):
        def step():
            return np.sort(np.broadcast_to(rows * feed.dequeue(), (columns, 100)).ravel())[-1]

        feed.enqueue(7)
        return tw.submit(feed.name, step)

    first = submit(feeds[0], 800)
    until(lambda: first.step == 1, 60)
    second = submit(feeds[1], 800)
    until(lambda: "bytes of memory on cpu:0" in waits_for(http, "b"), 60)
    assert (second.status, second.step, feeds[1].size()) == ("queued", 0, 1)
    with pytest.raises(tw.ResourceExhausted, match="quota of 3,000,000"):
        submit(feeds[2], 5000).wait(60)
    for feed in feeds:
        feed.close()
    second.wait(60)
    assert second.metrics()["value"].tolist() == [7]
    assert lab.runtime.namespace(http.namespace).account.reserved == 0


def test_what_a_job_holds_counts_in_the_quota_until_it_is_deleted(user, lab, request):
    gc.disable()  # memory must not have to wait for the collector
    request.addfinalizer(gc.enable)
    http = user(memory=3 * MB)
    account, feed = lab.runtime.namespace(http.namespace).account, tw.Feed("items", INT)
    before = account.charged
    job = tw.submit("sum", lambda x: x[feed.dequeue()], np.ones(2 * MB // 8))
    with pytest.raises(tw.ResourceExhausted):
        tw.wait(tw.asarray(np.ones(2 * MB // 8)))
    feed.fill([0, 1]).result(60)
    job.wait(60)
    until(lambda: account.bytes == 0)
    assert account.charged > before
    job.delete()
    until(lambda: account.charged == before)


def test_a_log_that_outgrows_the_quota_fails_its_job(user):
    user(memory=50_000)
    count = tw.Variable(0)
    job = tw.submit("count", counting(count), state=count)
    with pytest.raises(tw.ResourceExhausted, match="the job's log"):
        job.wait(60)
    assert job.step == int(tw.load("count")["value"].numpy()) > 1000


def test_each_step_has_the_tokens_seconds(user):
    user(seconds=0.05)
    count = tw.Variable(0)
    job = tw.submit("loop", lambda: tw.while_loop(lambda x: x > 0, abs, count.assign_add(1) * 1))
    with pytest.raises(tw.ResourceExhausted, match=r"limit of 0\.05 s"):
        job.wait(60)


def test_a_state_past_the_disk_quota_is_refused_and_a_lost_room_is_waited_for(user, monkeypatch):
    monkeypatch.setattr(runner, "_RETRY", 0.01)
    http, count = user(disk=20_000), tw.Variable(0)
    with pytest.raises(tw.ResourceExhausted, match="on disk"):
        tw.submit("count", counting(count), state=np.ones(9000))
    assert ok(http.get("/v1/jobs")) == {"jobs": []}
    with paused_at(0) as gate:
        job = tw.submit("count", counting(count), steps=3, state=[count, np.ones(1000)])
        ok(http.delete("/v1/checkpoints/count"))
        tw.save("other", np.ones(1500))
        gate.release()
        until(lambda: "room to save its state" in waits_for(http, "count"))
    ok(http.delete("/v1/checkpoints/other"))
    job.wait(60)
    assert int(tw.load("count")["0"]) == 3


@pytest.mark.exhaustive
def test_endless_jobs_take_turns_with_each_other_and_with_calls(user):
    user()
    count = tw.Variable(0)
    jobs = [tw.submit(str(i), counting(count)) for i in range(4)]
    for _ in range(3):
        steps = [x.step for x in jobs]
        count.assign_sub(1).numpy()
        until(lambda steps=steps: all(x.step > n for x, n in zip(jobs, steps, strict=True)), 60)
    for job in jobs:
        job.cancel()
    assert int(count) == sum(x.step for x in jobs) - 3


def test_an_admin_lists_and_cancels_any_job_but_reads_none_and_others_see_nothing(user, lab):
    ada = user()
    count, table = tw.Variable(0), tw.asarray(np.arange(3))
    job = tw.submit("run/1", summing(count, feed := tw.Feed("items", INT)))
    feed.enqueue(5)
    until(lambda: job.step == 1, 60)
    with pytest.raises(IndexError):
        tw.submit("failed", lambda: table[count]).wait(60)
    bob, admin = user(), user(scope="admin")
    cancel = f"/v1/admin/jobs/{ada.namespace}/run/1/cancel"
    assert ok(bob.get("/v1/jobs")) == {"jobs": []}
    refused(bob.get("/v1/admin/jobs"), 403), refused(bob.post(cancel), 403)
    for http in (bob, admin):
        for path in ("run/1", "run/1/metrics"):
            refused(http.get(f"/v1/jobs/{path}"), 404)
        (
            refused(http.post("/v1/jobs/run/1/cancel"), 404),
            refused(http.delete("/v1/jobs/run/1"), 404),
        )
    token = servers.create_token(lab.directory, f"{ada.namespace}-app", "call", ada.namespace)
    with servers.client(lab, token) as app:
        refused(app.get("/v1/jobs"), 403)
    failed, running = (
        x for x in ok(admin.get("/v1/admin/jobs"))["jobs"] if x["token"] == ada.namespace
    )
    assert (running["step"], running["latest"], failed["error"]["code"]) == (
        1,
        {},
        "invalid_argument",
    )
    assert "table" not in str(failed) and "5" not in failed["error"]["message"]
    assert ok(admin.post(cancel))["status"] == "cancelled"
    with pytest.raises(tw.Cancelled, match="an admin cancelled it"):
        job.wait()
    refused(admin.post("/v1/admin/jobs/nobody/x/cancel"), 404, "no namespace")


def test_the_owners_job_outlasts_the_first_token_and_a_restart(tmp_path):
    def goes_on(server):
        with tw.connect(server.url, token=token):
            server.runtime.namespace().jobs.review(server.runtime.tokens())
            first = (job := tw.Job.open("long")).step
            until(lambda: job.status == "cancelled" or job.step > first)
            return job.status == "running"

    with servers.in_thread(data_dir=tmp_path) as server:
        with tw.connect(server.url):
            tw.submit("long", counting(tw.Variable(0)))
        assert "--namespace default" in cli.run("token", "create", "ada", "--data-dir", tmp_path)
        token = servers.create_token(tmp_path, "me", "full", "default")
        assert goes_on(server)
    with servers.in_thread(data_dir=tmp_path) as server:
        assert goes_on(server)


def test_revoking_a_token_cancels_its_jobs_and_clearing_a_namespace_deletes_them(user, lab):
    ada, count = user(), tw.Variable(0)
    tw.submit("revoked", counting(count), state=count)
    heir = user(namespace=ada.namespace)
    endless = tw.submit("endless", summing(tw.Variable(0), tw.Feed("items", INT)))
    (tokens := Tokens(lab.directory)).revoke(ada.namespace), tokens.close()
    with pytest.raises(tw.Cancelled, match="token is no longer valid"):
        (job := tw.Job.open("revoked")).wait(60)
    assert int(tw.load("revoked")["value"]) == job.step and endless.status != "cancelled"
    ok(user(scope="admin").delete(f"/v1/admin/namespaces/{ada.namespace}"))
    assert ok(heir.get("/v1/jobs")) == {"jobs": []}
    assert ok(heir.get("/v1/checkpoints")) == {"checkpoints": []}


def test_a_jobs_thread_never_waits_for_the_card_to_log(servers_by_kind, name, monkeypatch):
    class Waits(Counter):
        def __setitem__(self, reason, count):
            by_thread[threading.get_ident(), reason] += 1

    server, by_thread = servers_by_kind("stand-in"), Counter()
    with tw.connect(server.url), paused_at(3, 43) as gate:
        count, table = tw.Variable(0), tw.asarray(np.arange(100))
        job = tw.submit(name, lambda: table[count.assign_add(1)])  # whose index may yet fail
        until(lambda: job.step == 3, 60)
        monkeypatch.setattr(server.stand_in.counts, "waits", Waits())
        gate.release()
        until(lambda: job.step == 43, 60)
        found = by_thread.copy()
        job.cancel()
        assert job.metrics()["value"].tolist() == [*range(1, 44)]
    # Pacing waits for the step four before the newest, which leaves the card busy.
    assert {reason for thread, reason in found if thread == gate.thread} == {"event"}
    assert sum(n for (thread, _), n in found.items() if thread == gate.thread) <= 40
