"""Time of each estimator's first call in a process, with a cold and a warm compilation cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.timing import Row, format_number

_PROGRAM = """
import time
from benchmarks.inputs import generate_clusters
X = generate_clusters(5000, 50)[0]
text = (3 * X[:, :10]).astype(int).astype(str).tolist()
start = time.perf_counter()
import lowdim
lowdim.{call}
print(time.perf_counter() - start)
"""
CALLS = [
    "UMAP().fit(X)",
    "AlignedUMAP().fit([X[:2500], X[2500:]], relations=[{0: 0}])",
    "TSNE().fit(X)",
    "Isomap(n_neighbors=10, n_landmarks=512).fit(X)",
    "SpectralEmbedding().fit(X)",
    "ClassicalMDS().fit(X)",
    "PCA(2).fit_transform(X)",
    "RandomProjection(20).fit_transform(X)",
    "ColumnSelector(5).fit(X)",
    "NeighborIndex().fit(X).query()",
    "NeighborsTransformer().fit_transform(X)",
    "RPTree().fit(X).query(X[:9])",
    "KDTree().fit(X).query(X[:9])",
    "Word2Vec().fit(text)",
    "GloVe().fit(text)",
    "LinearAutoencoder(max_epochs=1).fit_transform(X)",
    "VAE(max_epochs=1).fit_transform(X)",
    "ParametricUMAP(max_epochs=1).fit(X)",
]


def time_first_call(call: str) -> Row:
    with tempfile.TemporaryDirectory() as cache_directory:
        command = [sys.executable, "-W", "ignore", "-c", _PROGRAM.format(call=call)]
        env = {**os.environ, "NUMBA_CACHE_DIR": cache_directory}
        cold_seconds, warm_seconds = (
            float(subprocess.check_output(command, env=env)) for _ in range(2)
        )
    return {
        "Call": f"`{call}`",
        "Empty cache": format_number(cold_seconds),
        "Later process": format_number(warm_seconds),
    }


def time_first_calls() -> Iterator[Row]:
    return map(time_first_call, CALLS)


TABLES = {"first-calls": time_first_calls}
