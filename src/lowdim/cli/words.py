"""`lowdim words`: train word vectors on a corpus."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lowdim
from lowdim.cli import options
from lowdim.cli.messages import print_message, print_result
from lowdim.cli.methods import get_requested_parameters, list_setting_files

# The estimator class and the fixed parameters of each method.
_WORD_METHODS = {
    "skipgram": ("Word2Vec", {}),
    "svd": ("Word2Vec", {"solver": "svd"}),
    "glove": ("GloVe", {}),
}


def run_words(
    corpus: Annotated[Path, Argument(help="UTF-8 text, with one sentence per line.")],
    *,
    output_path: Annotated[
        Path,
        Option(
            "-o", "--output", metavar="FILE", help="Write the vectors: text, or binary if .bin."
        ),
    ],
    method: Annotated[
        str, Option(metavar="NAME", help=f"One of {', '.join(_WORD_METHODS)}.")
    ] = "skipgram",
    n_components: Annotated[
        int | None, Option(metavar="N", help="The dimension of the vectors. [default: 100]")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other parameter.")
    ] = None,
    seed: options.Seed = None,
    n_jobs: options.ThreadCount = None,
    model_path: Annotated[
        Path | None, Option("--save", metavar="MODEL", help="Also save the complete model.")
    ] = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Train a vector for each word of CORPUS."""
    start_time = time.perf_counter()
    if method.lower() not in _WORD_METHODS:
        raise ValueError(f"There is no method {method!r}. Choose from {', '.join(_WORD_METHODS)}.")
    from lowdim.cli.outputs import check_output_paths
    from lowdim.io import atomic_write
    from lowdim.io.vectors import is_binary, write_vectors

    protected_paths = [corpus, *list_setting_files(settings)]
    output_paths = check_output_paths([output_path, model_path], protected_paths)
    class_name, fixed_parameters = _WORD_METHODS[method.lower()]
    model = getattr(lowdim, class_name)(verbose=True, **fixed_parameters)
    estimator_options = options.EstimatorOptions(
        seed, n_components, settings=settings, n_jobs=n_jobs
    )
    model.set_params(**get_requested_parameters(estimator_options, [method], model.get_params()))
    model.fit(corpus)
    with atomic_write(output_path) as file:  # The file is renamed only after the model is saved.
        write_vectors(model, file, is_binary(output_path))
        file.flush()
        if model_path is not None:
            lowdim.save(model.set_params(verbose=False), model_path)
    print_message(f"Wrote {', '.join(map(str, output_paths))}.")
    word_count, seconds = len(model.vocabulary_), time.perf_counter() - start_time
    result = {"method": method, "words": word_count, "files": output_paths, "seconds": seconds}
    print_result(result, [f"{method} trained {word_count:,} vectors in {seconds:.1f} s."], as_json)
