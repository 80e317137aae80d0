"""Saving and loading."""

import pickle

import numpy as np
import pytest

import gpubp
from gpubp.model_file import Contents


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_attachments_survive_files_and_pickles(path):
    net = gpubp.Network([3, 2], device="cpu", engine="array")
    tensors = {"a.b": np.arange(6, dtype=">i4").reshape(2, 3).T, "none": np.zeros((0, 2)), "one": np.array(True)}
    net.attachments["table"] = Contents({"classes": ["café", None, 2.5]}, tensors)
    net.attachments["bare"] = Contents({}, {})
    net.save(path)
    for copy in (gpubp.load(path, "cpu", engine="array"), pickle.loads(pickle.dumps(net))):
        assert copy.attachments["bare"] == Contents({}, {})
        description, found = copy.attachments["table"]
        assert description == {"classes": ["café", None, 2.5]}
        assert {name: array.tolist() for name, array in found.items()} == {n: t.tolist() for n, t in tensors.items()}
