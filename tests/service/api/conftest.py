import pytest

from tests.support.graphs import LAYER


@pytest.fixture
def held(http):
    """A REST session's id."""
    key = http.post("/v1/sessions").json()["id"]
    yield key
    http.delete(f"/v1/sessions/{key}")


@pytest.fixture
def layer(http):
    return "/v1/functions/" + http.post("/v1/functions", json=LAYER).json()["id"]
