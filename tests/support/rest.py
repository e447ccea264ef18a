"""Reading the HTTP API's replies."""

import json

import numpy as np


def ok(response):
    """The body, which must be strictly valid JSON."""
    assert response.is_success, response.text
    return (
        json.loads(response.text, parse_constant=lambda word: 1 / 0) if response.content else None
    )


def refused(response, status, words=""):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert words in error["message"]
    return error


def array(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def tensor(x):
    x = np.asarray(x)
    return {"dtype": x.dtype.name, "shape": x.shape, "data": x.ravel().tolist()}
