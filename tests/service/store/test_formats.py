"""Data directories that released versions wrote. These files are never written again."""

import shutil
from pathlib import Path

import numpy as np

import tapewire as tw
from tests.support import servers
from tests.support.rest import ok, refused


def test_format_1_opens_whole(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    tokens = dict(line.split() for line in (tmp_path / "tokens.txt").read_text().splitlines())
    with (
        servers.in_thread(data_dir=tmp_path, devices="cpu:0") as server,
        servers.client(server, tokens["app"]) as app,
        servers.client(server, tokens["revoked"]) as revoked,
        tw.connect(server.url, token=tokens["ada"]),
    ):
        refused(revoked.get("/v1/status"), 401)
        assert ok(app.get("/v1/status"))["token"] == {
            "name": "app",
            "namespace": "ada",
            "scope": "call",
            "memory": 10**9,
            "disk": 10**8,
            "sessions": 4,
            "seconds": 30,
        }
        (layer,) = ok(app.get("/v1/functions"))["functions"]
        inputs = {"x": [[1, 0, 0]], "w": {"variable": "w"}}
        reply = ok(app.post(f"/v1/functions/{layer['id']}/call", json={"inputs": inputs}))
        np.testing.assert_allclose(reply["outputs"]["y"]["data"], np.tanh([0, 1]), 1e-6)
        reply = ok(app.post("/v1/exports/double/call", json={"inputs": {"x": [[1, 0, 0]]}}))
        assert reply["outputs"]["output"]["data"] == [0, 2]
        assert ok(app.get("/v1/exports/double"))["max_batch_size"] == 8
        assert not tw.Variable.open("steps").trainable
        saved = {"w": np.arange(6).reshape(3, 2), "more.0": np.array([1 + 2j]), "more.1": True}
        np.testing.assert_equal(tw.numpy(tw.load("run/1")), saved)
        feed = tw.Feed.open("rows")
        assert [(x["x"].tolist(), int(x["y"])) for x in feed] == [([0], 1), ([0, 1], 2)]
        assert feed.capacity == 5
