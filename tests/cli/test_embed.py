import csv
import resource
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import lowdim
from lowdim.cli.methods import METHODS


def test_csv_input_gives_the_library_embedding_a_plot_and_scores(run_cli, blobs):
    output = run_cli("embed a.csv -o out.csv --plot plot.png --color kind --seed 0")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["subject", "kind", "umap1", "umap2"]
    assert rows[7][:2] == ["007", "0"]
    expected = lowdim.UMAP(random_state=0).fit_transform(blobs.X)
    assert_array_equal(np.array([row[2:] for row in rows], np.float32), expected)
    assert np.ptp(imread("plot.png")[..., :3], axis=2).max() > 0.5  # Some pixel is not gray.
    assert output.out.startswith("umap took ")
    assert output.out.endswith(f"{lowdim.quality.assess(blobs.X, expected, random_state=0)}\n")
    assert "60 rows of 5 columns: a, b, c, d, e." in output.err
    assert "Layout" in output.err


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
def test_every_method_matches_its_estimator_and_can_be_saved(
    run_cli, run_json, blobs, method, convert
):
    X, data_path = convert(blobs.X), "a.npz" if convert is np.asarray else "sparse.npz"
    sparse.save_npz("sparse.npz", sparse.csr_matrix(X))
    result = run_json(f"embed {data_path} -o out.npy --method {method} --seed 1 --save m")
    model = getattr(lowdim, METHODS[method])(n_components=2)
    if "random_state" in model.get_params():
        model.set_params(random_state=1)
    expected = sparse.csr_matrix(model.fit_transform(X)).toarray()
    assert_array_equal(np.load("out.npy"), expected)
    assert (result["method"], result["rows"], result["files"]) == (method, 60, ["out.npy", "m"])
    assert result["scores"]["trustworthiness"]["value"] > 0.7
    run_cli(f"transform m {data_path} -o transformed.npy")
    assert_allclose(np.load("transformed.npy"), expected, atol=1e-4)


def test_parameters_are_passed_to_the_estimator(run_cli, blobs):
    np.save("init.npy", blobs.X[:, :3])
    flags = "--n-neighbors 5 --n-components 3 --metric minkowski --min-dist 0.5 --n-jobs 1 --seed 4"
    settings = "--set n-epochs=30 --set unique=true --set init=init.npy"
    run_cli(f"""embed a.npz -o out.NPY {flags} {settings} --set "metric_kwds={{'p': 3}}" """)
    model = lowdim.UMAP(5, 3, "minkowski", {"p": 3}, min_dist=0.5, random_state=4)
    model.set_params(n_epochs=30, unique=True, init=blobs.X[:, :3])
    assert_array_equal(np.load("out.NPY"), model.fit_transform(blobs.X))


def test_supervised_uses_the_color_column_as_the_target(run_cli, blobs):
    run_cli("embed a.csv -o out.npy --color kind --supervised --set target_weight=0.9 --seed 0")
    model = lowdim.UMAP(target_weight=0.9, random_state=0)
    assert_array_equal(np.load("out.npy"), model.fit_transform(blobs.X, blobs.y))


def test_supervised_handles_missing_and_continuous_labels(run_cli, blobs):
    labels = np.array(["", "NA", "T"])[blobs.y]
    pd.DataFrame(blobs.X).add_prefix("x").assign(kind=labels).to_parquet("b.parquet")
    assert (
        "40 rows have no label"
        in run_cli("embed b.parquet -o out.npy --color kind --supervised --seed 0").err
    )
    expected = lowdim.UMAP(random_state=0).fit_transform(blobs.X, np.where(blobs.y == 2, 0, -1))
    assert_array_equal(np.load("out.npy"), expected)
    run_cli("embed a.csv -o auto.npy --color a --supervised --seed 0")
    run_cli("embed a.csv -o l2.npy --color a --supervised --seed 0 --set target_metric=l2")
    assert_array_equal(np.load("auto.npy"), np.load("l2.npy"))


@pytest.mark.parametrize("command", ["embed a.npz -o out.csv", "compare a.npz --methods pca,umap"])
def test_missing_gpu_is_a_one_line_error(run_failing_command, monkeypatch, command):
    def raise_error():
        raise RuntimeError("There is no GPU.")

    monkeypatch.setattr("lowdim.cuda.estimator.load_cuda_backend", raise_error)
    assert "There is no GPU." in run_failing_command(f"{command} --device cuda")


def test_densmap_radii_are_output_columns(run_cli):
    run_cli("embed a.npz -o out.parquet --set output_dens=True")
    assert list(pd.read_parquet("out.parquet")) == ["y", "rad_orig", "rad_emb", "umap1", "umap2"]


def test_dominant_column_is_reported_unless_scaled(run_cli, blobs):
    X = blobs.X * [1, 1, 1000, 1, 0]
    pd.DataFrame(X, columns=["a", "b", "income", "d", "e"]).to_parquet("b.parquet")
    assert "'income' has 100% of the variance" in run_cli("embed b.parquet -o out.npy").err
    assert "Warning" not in run_cli("embed b.parquet -o out.npy --scale --method pca").err
    standardized = (X - X.mean(axis=0)) / np.where(X.std(axis=0), X.std(axis=0), 1)
    assert_allclose(np.load("out.npy"), lowdim.PCA(2).fit_transform(standardized), atol=1e-6)


def test_missing_values_are_rejected_dropped_or_imputed(run_cli, run_failing_command, blobs):
    frame = pd.read_csv("a.csv", dtype={"subject": str})
    frame.loc[7, "c"] = np.nan
    frame.to_csv("b.csv", index=False)
    command = "embed b.csv -o out.parquet --exclude kind --method pca"
    assert "line 9: row 8 of column 'c' is missing. Pass --missing" in run_failing_command(command)
    assert "Dropped 1 of 60 rows for missing values: 8." in run_cli(f"{command} --missing drop").err
    assert list(pd.read_parquet("out.parquet").subject[6:8]) == ["006", "008"]
    run_cli(f"{command} --missing mean")
    imputed = frame.iloc[:, 2:].fillna(frame.c.mean()).to_numpy()
    actual = pd.read_parquet("out.parquet")[["pca1", "pca2"]]
    assert_allclose(actual, lowdim.PCA(2).fit_transform(imputed), atol=1e-6)


def test_h5ad_output_adds_the_embedding_and_preserves_the_input(run_cli, run_json, blobs):
    X = blobs.X.copy()
    X[3, 0] = np.nan
    obs = pd.DataFrame({"kind": pd.Categorical(blobs.y)}, [f"cell{i}" for i in range(60)])
    counts = sparse.csr_matrix(np.abs(blobs.X).round())
    adata = anndata.AnnData(counts, obs, obsm={"X_pca": X}, uns={"lab": "test"})
    adata.var_names = list("ABCDE")
    adata.write_h5ad("a.h5ad")
    result = run_json("embed a.h5ad -o b.h5ad --plot plot.png --color B --missing drop --seed 0")
    output_adata = anndata.read_h5ad("b.h5ad")
    expected = lowdim.UMAP(random_state=0).fit_transform(np.delete(X, 3, axis=0))
    assert_array_equal(output_adata.obsm["X_umap"], np.insert(expected, 3, np.nan, axis=0))
    assert result["dropped"] == [4]
    assert (output_adata.uns["lab"], (counts != output_adata.X).nnz) == ("test", 0)
    pd.testing.assert_frame_equal(output_adata.obs, adata.obs)
    assert run_json("score b.h5ad b.h5ad --missing drop --seed 0")["scores"] == result["scores"]
    assert "X_new_pca" in run_cli("embed b.h5ad -o c.h5ad --method pca --missing mean").err
    assert_array_equal(anndata.read_h5ad("c.h5ad").obsm["X_pca"], X)


def test_html_page_receives_the_columns_and_row_scores(run_cli, monkeypatch):
    calls = []

    def record_call(embedding, columns, original=lowdim.plot.interactive, **options):
        calls.append((columns, options))
        return original(embedding, columns, **options)

    monkeypatch.setattr(lowdim.plot, "interactive", record_call)
    run_cli("embed a.csv --html page.html --color kind")
    ((columns, options),) = calls
    assert list(columns) == ["subject", "kind", *"abcde"]
    assert (columns["subject"][7], options["color"], len(options["trust"])) == ("007", "kind", 60)
    assert '"007"' in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("absent.csv -o out.csv", "absent.csv: No such file"),
        ("absent.parquet -o out.csv", "absent.parquet: No such file"),
        ("a.csv -o ./a.csv", "would replace a.csv"),
        ("a.csv -o out.csv --save a.csv", "would replace a.csv"),
        ("a.csv -o out.csv --save out.csv", "would replace out.csv"),
        ("a.csv -o init.npy --set init=./init.npy", "would replace init.npy"),
        ("a.csv --save init.npy --set 'init = init.npy'", "would replace init.npy"),
        ("a.csv -o out.xls", "must end in .csv"),
        ("a.csv -o absent/out.csv", "no directory"),
        ("a.csv -o directory.csv", "not a regular file"),
        ("a.csv -o out.csv --plot plot.bmp", "must end in .png"),
        ("a.csv -o out.csv --plot absent/plot.png", "no directory"),
        ("a.csv --html plot.png", "must end in .html"),
        ("a.csv -o out.csv --exclude kinds", "Did you mean 'kind'"),
        ("a.csv -o out.npy --verbatim", "--verbatim is for CSV"),
        ("a.csv -o out.csv --layer counts", "--layer is for .h5ad"),
        ("a.csv -o out.csv --method lle", "Choose from "),
        ("a.csv -o out.csv --perplexity 5", "perplexity is not a parameter of umap"),
        ("a.csv -o out.csv --method t-SNE --set perplexty=5", "Did you mean perplexity"),
        ("a.csv -o out.csv --set spread", "NAME=VALUE"),
        ("a.csv -o out.csv --seed 1 --set random_state=2", "set twice"),
        ("a.csv -o out.csv --set target_weight=1", "--supervised"),
        ("a.csv -o out.csv --set transform_mode=graph", "produces no embedding"),
        ("a.csv -o out.csv --method projection --set eps=0.2 --n-components 2", "determine n_comp"),
        ("a.csv -o out.csv --supervised", "--color"),
        ("a.csv", "--output"),
    ],
)
def test_invalid_input_is_a_one_line_error_before_the_fit(command, cause, run_cli, read_files):
    Path("out.csv").write_text("previous")
    Path("directory.csv").mkdir()
    original_files = read_files()
    (message,) = run_cli(f"embed {command}", 1).err.splitlines()
    assert message.startswith("Error: ")
    assert cause in message
    assert read_files() == original_files


def test_output_does_not_replace_a_file_of_an_input_directory(run_failing_command, blobs):
    Path("parts").mkdir()
    pd.DataFrame(blobs.X).add_prefix("x").to_parquet("a.parquet")
    Path("parts/0.parquet").symlink_to("../a.parquet")
    assert "would replace parts/0.parquet" in run_failing_command("embed parts -o a.parquet")
    Path("parts/zarr.json").touch()
    assert "part of the input" in run_failing_command("embed parts --save parts/zarr.json")


@pytest.mark.parametrize("name", ["b.csv", "b.npy", "b.parquet", "b.h5ad", "b.png", "b.html", "b"])
def test_write_error_names_the_output_file(name, run_cli, run_failing_command):
    flag = {".png": "--plot", ".html": "--html", "": "--save"}.get(Path(name).suffix, "-o")
    # Caches are written without the limit.
    run_cli(command := f"embed a.csv --method pca {flag} {name}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        message = run_failing_command(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"Error: {name}: ")


@pytest.mark.parametrize("flag", ["--n-neighbors many", "--unknown kind", "--missing zero"])
def test_usage_error_exits_with_status_2(run_failing_command, flag):
    assert flag.split()[0] in run_failing_command(f"embed a.csv -o out.csv {flag}", 2)


def test_estimator_error_is_the_last_line(run_failing_command):
    assert "spread must be" in run_failing_command("embed a.npz -o out.csv --set spread=wide")


@pytest.mark.parametrize(
    ("flags", "module"), [("-o b.h5ad", "anndata"), ("--html b.html", "plotly")]
)
def test_missing_extra_is_reported_before_reading(run_cli, monkeypatch, flags, module):
    monkeypatch.setitem(sys.modules, module, None)
    (message,) = run_cli(f"embed a.csv {flags}", 1).err.splitlines()
    assert "pip install 'lowdim[" in message


@pytest.mark.parametrize(
    ("error_type", "exit_status"), [(KeyboardInterrupt, 130), (MemoryError, 1)]
)
@pytest.mark.parametrize(
    "function_name", ["lowdim.plot.embedding", "lowdim.io.models.format.write_model"]
)
def test_failure_while_writing_changes_no_file(
    run_cli, read_files, monkeypatch, function_name, error_type, exit_status
):
    def raise_error(*args, **options):
        raise error_type

    monkeypatch.setattr(function_name, raise_error)
    for name in ("out.csv", "plot.png", "m"):
        Path(name).write_text("previous")
    original_files = read_files()
    run_cli("embed a.npz -o out.csv --plot plot.png --save m", exit_status)
    assert read_files() == original_files


def test_embedding_is_written_even_if_scoring_fails(run_json, blobs):
    np.save("two.npy", blobs.X[:2])
    assert run_json("embed two.npy -o out.npy --method pca")["scores"] is None
    assert np.load("out.npy").shape == (2, 2)


def test_warning_is_one_line(run_cli):
    output = run_cli("embed a.npz -o out.csv --n-neighbors 99").err
    (warning,) = [text for text in output.splitlines() if "arning" in text]
    assert warning.startswith("Warning: n_neighbors=99 is too many")


def test_version_and_short_help_flags(run_cli):
    assert run_cli("--version").out == f"lowdim {lowdim.__version__}\n"
    assert run_cli("embed -h").out == run_cli("embed --help").out != ""


def test_help_does_not_import_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "lowdim.cli", "embed", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {text.split("|")[-1].strip() for text in process.stderr.splitlines()}
    assert "--n-neighbors" in process.stdout
    assert modules & {"typer", "numpy", "numba", "sklearn", "pyarrow", "matplotlib"} == {"typer"}
