"""`lowdim score`, `lowdim compare` and `lowdim inspect`."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from scipy import sparse


@pytest.mark.parametrize("output_path", ["out.csv", "out.parquet", "out.h5ad"])
def test_score_infers_the_columns_and_reproduces_the_scores_of_embed(run_json, output_path):
    options = "--seed 0 --metric cosine --scale"
    embed_result = run_json(f"embed a.csv -o {output_path} --color kind --exclude e {options}")
    result = run_json(f"score a.csv {output_path} {options}")
    assert result["columns"] == list("abcd")
    for name, score in embed_result["scores"].items():
        assert result["scores"][name] == pytest.approx(score, abs=1e-3)


def test_commands_score_with_the_output_metric(run_json):
    options = "--seed 0 --set output_metric=haversine --set recall=1"
    expected = run_json(f"embed a.npz -o sphere.npy {options}")["scores"]
    assert run_json(f"compare a.npz --methods umap {options}")["methods"][0]["scores"] == expected
    score_command = "score a.npz sphere.npy --seed 0"
    assert run_json(f"{score_command} --output-metric haversine")["scores"] == expected
    assert run_json(score_command)["scores"] != expected


def test_score_accepts_an_external_embedding(run_cli, run_json, blobs):
    np.save("same.npy", 2 * blobs.X)
    assert run_cli("score a.npz same.npy").out.splitlines()[0].split() == ["recall", "1.000"]
    combined = pd.read_csv("a.csv").assign(UMAP_1=blobs.X[:, 0], UMAP_2=blobs.X[:, 1])
    combined.to_csv("combined.csv", index=False)
    result = run_json("score combined.csv combined.csv --exclude kind")
    assert (result["columns"], result["coordinates"]) == (list("abcde"), ["UMAP_1", "UMAP_2"])
    assert run_json("score a.npz a.csv --coordinates d,e")["coordinates"] == ["d", "e"]


def test_score_warns_when_it_reduces_n_neighbors(run_cli):
    assert (
        "--n-neighbors 50, so the scores use 29"
        in run_cli("score a.npz a.npz --n-neighbors 50").err
    )


def test_score_rejects_mismatched_rows(run_cli, run_failing_command):
    run_cli("embed a.csv -o out.parquet --method pca")
    pd.read_parquet("out.parquet").iloc[::-1].to_csv("sorted.csv", index=False)
    assert "'subject' is in a different order" in run_failing_command("score a.csv sorted.csv")
    pd.read_parquet("out.parquet").iloc[1:].to_csv("short.csv", index=False)
    assert "59 rows and the data has 60" in run_failing_command("score a.csv short.csv")


def test_score_detects_shuffled_rows_when_some_ids_differ(run_cli, run_failing_command):
    run_cli("embed a.csv -o out.parquet --method pca")
    frame = pd.read_parquet("out.parquet")
    frame.loc[:2, "subject"] = "renamed"
    frame.to_csv("renamed.csv", index=False)
    run_cli("score a.csv renamed.csv")
    frame.iloc[::-1].to_csv("reversed.csv", index=False)
    assert "'subject' is in a different order" in run_failing_command("score a.csv reversed.csv")


def test_inspect_suggests_at_most_the_rank(run_json):
    np.save("wide.npy", np.random.default_rng(0).normal(size=(30, 5000)))
    assert "--n-components 29." in " ".join(run_json("inspect wide.npy --seed 0")["suggestions"])


def test_compare_agrees_with_embed(run_json):
    result = run_json("compare a.npz --methods pca,umap,tsne --perplexity 5 --seed 0")["methods"]
    assert [entry["method"] for entry in result] == ["pca", "umap", "tsne"]
    embed_result = run_json("embed a.npz -o out.npy --method tsne --perplexity 5 --seed 0")
    assert result[2]["scores"] == embed_result["scores"]


def test_compare_draws_a_panel_for_each_method_and_continues_after_a_failure(run_cli):
    output = run_cli(
        "compare a.csv --methods pca,mds,umap --set spread=0 --plot all.png --color kind"
    )
    assert "umap failed. spread must be" in output.err
    lines = [line.split() for line in output.out.splitlines()]
    assert [line[0] for line in lines] == ["method", "pca", "mds", "umap"]
    assert [len(line) for line in lines] == [7, 7, 7, 2]
    height, width, _ = imread("all.png").shape
    assert width > 1.5 * height


def test_compare_rejects_a_parameter_that_no_method_has(run_failing_command):
    assert "not a parameter of pca or mds" in run_failing_command(
        "compare a.csv --methods pca,mds --min-dist 1"
    )
    assert "Every method failed" in run_failing_command(
        "compare a.csv --methods umap --set spread=0"
    )


def test_inspect_measures_a_sphere(run_cli, run_json):
    X = np.random.default_rng(0).normal(size=(1500, 3))
    X = np.column_stack([2 * X / np.linalg.norm(X, axis=1, keepdims=True), np.ones(1500)])
    np.save("sphere.npy", np.vstack([X, X[:100]]))
    result = run_json("inspect sphere.npy --seed 0")
    assert (result["rows"], result["width"], result["duplicates"]) == (1600, 4, 100)
    assert result["constant_columns"] == ["column4"]
    assert_allclose(result["explained_variance_ratio"], [1 / 3, 1 / 3, 1 / 3, 0], atol=0.04)
    assert result["dimensions"]["mle"]["dimension"] == pytest.approx(2, abs=0.15)
    assert result["reach"]["reach"] == pytest.approx(2, abs=0.2)
    output = run_cli("inspect sphere.npy --seed 0").out
    for expected in [
        "100 rows repeat",
        "3 for 90%",
        "Dimension, twonn",
        "Reach",
        "--method isomap",
    ]:
        assert expected in output


def test_inspect_reports_skipped_measurements(run_cli, run_json, blobs):
    np.save("few.npy", blobs.X[:5])
    assert "at least 20 distinct rows" in run_cli("inspect few.npy").out
    np.save("same.npy", np.ones((30, 3)))
    assert run_json("inspect same.npy")["duplicates"] == 29
    sparse.save_npz("sparse.npz", sparse.csr_matrix(blobs.X))
    result = run_json("inspect sparse.npz")
    assert (result["reach"], list(result["skipped"])) == (None, ["reach"])


def test_inspect_of_flat_data_suggests_pca(run_json):
    np.save("flat.npy", np.random.default_rng(0).random((300, 2)) @ [[1, 0, 1], [0, 1, 1]])
    result = run_json("inspect flat.npy --seed 0")
    assert result["reach"]["reach"] is None
    assert "--method pca" in result["suggestions"][0]


def test_inspect_does_not_report_a_gaussian_as_flat(run_json):
    np.save("gaussian.npy", np.random.default_rng(0).normal(size=(200, 40)))
    result = run_json("inspect gaussian.npy --seed 0")
    assert (result["reach"], list(result["skipped"])) == (None, ["reach"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--methods umop", "no method 'umop'"), ("--methods umap --set spread=-1", "spread")],
)
def test_compile_rejects_invalid_parameters(run_failing_command, arguments, message):
    assert message in run_failing_command(f"compile {arguments}")
