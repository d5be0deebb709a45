"""Small fitted models, and the sample files of each format version.

Never replace a sample. For a new estimator or format version, run this module to add the missing
ones. A sample's `.npy` file holds its output for `NEW_ROWS` at the time that it was written.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
from helpers import make_blobs

import lowdim
from lowdim._core.estimator import FORMAT_VERSION

SAMPLE_DIRECTORY = Path(__file__).parent / "io" / "saved"
X, LABELS = make_blobs(60, columns=4)
NEW_ROWS, NEW_LABELS = make_blobs(9, 1, columns=4)
ESTIMATOR_NAMES = [name for name in lowdim.__all__ if isinstance(getattr(lowdim, name), type)]


def set_seed(model):
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


def fit_model(name):
    model = set_seed(getattr(lowdim, name)())
    small_parameters = {"max_epochs": 5, "hidden_layer_sizes": 8}
    model.set_params(**{k: v for k, v in small_parameters.items() if k in model.get_params()})
    if name == "WordVectors":
        model.vectors_, model.vocabulary_ = X[:3].astype(np.float32), {"0": 0, "1": 1, "2": 2}
        return model
    if isinstance(model, lowdim.WordVectors):
        return model.set_params(n_components=4).fit(LABELS.astype(str).reshape(-1, 6).tolist())
    if name == "RandomProjection":
        model.set_params(n_components=3)
    if name == "AlignedUMAP":
        return model.fit([X, X + 1], relations=[{i: i for i in range(60)}])
    return model.fit(X)


def compute_output(model):
    """Return the model's output for input that it was not fitted to."""
    if isinstance(model, lowdim.AlignedUMAP):
        return model.mappers_[1].transform(NEW_ROWS)
    if isinstance(model, lowdim.WordVectors):
        return model.transform(["2", "0"])
    if hasattr(model, "query"):
        return model.query(NEW_ROWS).distances
    return model.transform(NEW_ROWS)


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def read_document(path):
    return json.loads(read_members(path)["model.json"])


def replace_members(path, replacements, compression=zipfile.ZIP_STORED):
    """Rewrite an archive with valid checksums, as an editor or another writer would."""
    members = read_members(path) | replacements
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


if __name__ == "__main__":
    for name in ESTIMATOR_NAMES:
        if not (path := SAMPLE_DIRECTORY / f"{name}-{FORMAT_VERSION}.lowdim").exists():
            lowdim.save(model := fit_model(name), path)
            np.save(path.with_suffix(".npy"), compute_output(model))
