"""`network` makes networks on each engine in turn, so that one suite covers them all."""

from functools import partial

import pytest

import gpubp

ENGINES = {
    "array": {"device": "cpu", "engine": "array"},
    "cpu": {"device": "cpu", "engine": "fused"},
}


@pytest.fixture(params=ENGINES)
def network(request):
    return partial(gpubp.Network, **ENGINES[request.param])
