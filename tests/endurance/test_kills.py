import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import safetensors.numpy

from tests.support import servers
from tests.support.graphs import LAYER
from tests.support.rest import ok, tensor


def test_a_kill_loses_nothing_that_was_acknowledged(tmp_path, size):
    rng, numbers, kills = random.Random(0), itertools.count(1), size(4, 100)
    acknowledged, begun, functions, drafts = {"saved": 0, "sent": 0}, {}, set(), 0

    def write(http, name, count):
        begun[name] = count
        if name == "sent":
            file = safetensors.numpy.save({key: np.full(200_000, count) for key in "ab"})
            ok(http.put("/v1/checkpoints/sent", content=file))
        else:
            ok(http.put("/v1/variables/v", json=tensor(np.full(2000, count))))
            tensors = {key: {"variable": "v"} for key in "abcdefgh"}
            ok(http.post("/v1/checkpoints/saved/save", json={"tensors": tensors}))
        acknowledged[name] = count
        functions.add(ok(http.post("/v1/functions", json={**LAYER, "name": f"f{count}"}))["id"])

    def write_until_killed(http, name):
        try:
            while True:
                write(http, name, next(numbers))
        except httpx.TransportError:
            return

    for lap in range(kills + 1):
        with (
            servers.in_process(XDG_DATA_HOME=str(tmp_path)) as process,
            servers.client(process) as http,
        ):
            for name in acknowledged:
                if not lap:
                    write(http, name, next(numbers))
                arrays = safetensors.numpy.load(http.get(f"/v1/checkpoints/{name}").content)
                (count,) = np.unique([*arrays.values()])
                assert count in (acknowledged[name], begun[name])
                acknowledged[name] = count
            assert functions <= {x["id"] for x in ok(http.get("/v1/functions"))["functions"]}
            assert len([*tmp_path.rglob("*.safetensors")]) == 2
            if lap < kills:
                with ThreadPoolExecutor() as pool:
                    writers = [pool.submit(write_until_killed, http, x) for x in acknowledged]
                    time.sleep(rng.uniform(0.05, 0.3))
                    servers.until(lambda: len([*tmp_path.rglob("*.safetensors")]) > 2)
                    time.sleep(rng.uniform(0, 0.005))
                    process.kill(), process.wait()
                    [x.result() for x in writers]
                drafts += len([*tmp_path.rglob("*.safetensors")]) > 2
    print(f"{kills} kills in {next(numbers)} saves; {drafts} left a file half done")
