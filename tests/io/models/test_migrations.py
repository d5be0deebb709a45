import io
import json
import pickle
from collections import Counter

import numpy as np
import pytest
from helpers import compute_accuracy
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import (
    ESTIMATOR_NAMES,
    LABELS,
    NEW_LABELS,
    NEW_ROWS,
    SAMPLE_DIRECTORY,
    X,
    compute_output,
    read_members,
)

import lowdim
from lowdim.cli import run_command
from lowdim.io.models.format import read_model, write_model

SAMPLES = sorted(path.stem for path in SAMPLE_DIRECTORY.glob("*.lowdim"))
CLI_SAMPLES = [name for name in SAMPLES if name.startswith("cli-")]
# These optimize each new row, and a later release may converge to another point.
ITERATIVE_TRANSFORMS = ("UMAP", "AlignedUMAP", "TSNE", "PaCMAP", "LocalMAP")


def count_stored_values(path):
    """Count a file's scalars and arrays, ignoring their names, without lowdim's decoder."""
    members = read_members(path)

    def iter_values(node):
        match node:
            case {"array": member_name}:
                array = np.load(io.BytesIO(members[member_name]))
                yield array.dtype.str, array.shape, array.tobytes()
            case {"dict": [_, values]}:
                yield from iter_values(values)
            case dict():  # Version 1 stored `_a` and `_b` twice.
                yield from iter_values([node[key] for key in node if key not in ("_a", "_b")])
            case list():
                for item in node:
                    yield from iter_values(item)
            case _:
                yield repr(node)

    return Counter(iter_values(json.loads(members["model.json"]) | {"version": None}))


def assert_same_clusters(actual, expected, embedding):
    assert compute_accuracy(embedding, LABELS, actual, NEW_LABELS) == 1
    assert compute_accuracy(expected, NEW_LABELS, actual, NEW_LABELS) == 1


def test_every_estimator_has_a_sample():
    assert {sample.partition("-")[0] for sample in SAMPLES} >= set(ESTIMATOR_NAMES)


@pytest.mark.parametrize("sample", SAMPLES)
def test_migration_preserves_every_stored_value(sample, tmp_path):
    path = SAMPLE_DIRECTORY / f"{sample}.lowdim"
    model, preprocessing = read_model(path, {})
    assert model.__getstate__()["extra_attributes"] == {}
    write_model(model, tmp_path / "model", preprocessing)
    assert not count_stored_values(path) - count_stored_values(tmp_path / "model")


@pytest.mark.parametrize("sample", [name for name in SAMPLES if name not in CLI_SAMPLES])
def test_sample_reproduces_its_output(sample):
    model = lowdim.load(SAMPLE_DIRECTORY / f"{sample}.lowdim")
    actual, expected = compute_output(model), np.load(SAMPLE_DIRECTORY / f"{sample}.npy")
    if type(model).__name__ not in ITERATIVE_TRANSFORMS:
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        return
    model, rows = (model.mappers_[1], X + 1) if hasattr(model, "mappers_") else (model, X)
    assert_array_equal(model.transform(rows), model.embedding_)
    assert_same_clusters(actual, expected, model.embedding_)


@pytest.mark.parametrize("sample", CLI_SAMPLES)
def test_command_line_sample_reproduces_its_output(sample, tmp_path):
    path, table, output = SAMPLE_DIRECTORY / sample, tmp_path / "new.csv", tmp_path / "output.npy"
    np.savetxt(table, NEW_ROWS[:, ::-1], delimiter=",", header="d,c,b,a", comments="")
    assert run_command(["transform", f"{path}.lowdim", str(table), "-o", str(output)]) == 0
    actual, expected = np.load(output), np.load(f"{path}.npy")
    if isinstance(model := lowdim.load(f"{path}.lowdim"), lowdim.UMAP):
        assert_same_clusters(actual, expected, model.embedding_)
    else:
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_version_1_pickle_equals_its_model_file():
    path = SAMPLE_DIRECTORY / "UMAP-1-supervised.pickle"
    actual, expected = pickle.loads(path.read_bytes()), lowdim.load(path.with_suffix(".lowdim"))
    assert actual.get_params() == expected.get_params()
    assert_array_equal(compute_output(actual), compute_output(expected))
    with pytest.raises(ValueError, match="update"):
        actual.update(NEW_ROWS)


def test_pickle_of_a_newer_version_raises():
    with pytest.raises(ValueError, match=r"format_version=99.*Upgrade"):
        lowdim.PCA().__setstate__({"format_version": 99})
