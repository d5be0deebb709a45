import io
import shutil
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import lowdim
from lowdim.io.models.format import write_model
from lowdim.io.tables.preprocessing import PreprocessingState


@pytest.fixture
def frame():
    return pd.read_csv("a.csv", dtype={"subject": str})


def test_columns_are_matched_by_name_and_scaled_as_in_the_fit(run_cli, frame):
    run_cli("embed a.csv -o out.npy --exclude kind --scale --save m --seed 0")
    new_frame = frame.iloc[25:28, ::-1].assign(extra=[1.5, 2.5, 9])
    new_frame.to_csv("new.csv", index=False, sep=";", decimal=",")
    transformed = pd.read_csv(
        io.StringIO(run_cli("transform m new.csv").out), dtype={"subject": str}
    )
    assert list(transformed) == ["kind", "subject", "extra", "umap1", "umap2"]
    assert list(transformed.subject) == ["025", "026", "027"]
    assert_array_equal(transformed[["umap1", "umap2"]].astype("f"), np.load("out.npy")[25:28])


def test_numbers_are_parsed_as_in_the_fit(run_cli, run_json, run_failing_command):
    Path("fit.csv").write_text("price;weight\n4.154;2\n1.200;3,5\n7.031;1\n")
    run_cli("embed fit.csv --method pca --save m -o out.npy")
    Path("new.csv").write_text("price;weight\n4.154;2\n")
    assert_allclose(run_json("transform m new.csv")["points"], np.load("out.npy")[:1], atol=1e-3)
    Path("new.csv").write_text("price;weight\n4.154;2.5\n")
    assert "contains '2.5', but --decimal is ','" in run_failing_command("transform m new.csv")
    Path("new.csv").write_text("price,weight\n4.154,2\n")
    assert "could mark decimals or thousands" in run_failing_command("transform m new.csv")


def test_header_separator_and_encoding_are_those_of_the_fit(run_cli):
    text = "name:7:3\nRīga:6:4\nLiepāja:1:9\nKlaipėda:8:2\n"
    Path("fit.csv").write_text(text, "cp1257")
    run_cli(
        "embed fit.csv --header --separator : --encoding cp1257 --method pca --save m -o out.csv"
    )
    actual = pd.read_csv(io.StringIO(run_cli("transform m fit.csv").out))
    pd.testing.assert_frame_equal(actual, pd.read_csv("out.csv"), atol=1e-5)


def test_text_file_is_transposed_as_in_the_fit(run_cli, run_json, frame):
    frame.drop(columns="kind").set_index("subject").T.to_csv("genes.csv")
    run_cli("embed genes.csv --transpose --header --method pca --save m -o out.npy")
    for name in ("genes.csv", "a.csv"):
        assert_allclose(run_json(f"transform m {name}")["points"], np.load("out.npy"), atol=1e-6)


def test_model_from_the_command_line_of_0_2_0_still_transforms(run_json):
    """0.2.0 wrote it: `lowdim embed fit.csv --method pca --scale --missing mean --save model`."""
    shutil.copytree(Path(__file__).with_name("saved"), ".", dirs_exist_ok=True)
    actual = run_json("transform pca-0.2.0.lowdim pca-0.2.0.csv")["points"]
    assert_allclose(actual, np.load("pca-0.2.0.npy"), atol=1e-6)


def test_control_characters_are_escaped_only_on_a_terminal(run_cli, frame, monkeypatch):
    frame.assign(subject="\x1b]0;title\x07").to_csv("b.csv", index=False)
    run_cli("embed b.csv --method pca --save m")
    piped_output = run_cli("transform m b.csv").out
    assert piped_output.count("\x1b]0;title\x07") == 60
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_cli("transform m b.csv").out == piped_output.replace("\x1b", r"\x1b").replace(
        "\x07", r"\x07"
    )


def test_missing_value_is_imputed_with_the_training_mean(
    run_cli, run_json, run_failing_command, frame, blobs
):
    frame.iloc[:2].assign(c=np.nan).to_parquet("new.parquet")
    imputed = blobs.X[:2].copy()
    imputed[:, 2] = blobs.X[:, 2].mean()
    expected = lowdim.PCA(2).fit(blobs.X).transform(imputed)
    run_cli("embed a.csv --exclude kind --method pca --save m --missing mean")
    assert_allclose(run_json("transform m new.parquet")["points"], expected, atol=1e-6)
    run_cli("embed a.csv --exclude kind --method pca --save m")
    assert "row 1 of column 'c' is missing" in run_failing_command("transform m new.parquet")
    assert_allclose(
        run_json("transform m new.parquet --missing mean")["points"], expected, atol=1e-6
    )


def test_fitted_columns_are_used_without_role_inference(run_cli, run_json, frame):
    frame.rename(columns={"a": "x[1]", "b": "p, q", "c": "label"}).to_csv("b.csv", index=False)
    run_cli("embed b.csv --columns '*' --exclude subject,kind --method pca --save m -o out.npy")
    result = run_json("transform m b.csv --color label --plot plot.png")
    assert result["columns"] == ["x[1]", "p, q", "label", "d", "e"]
    assert_allclose(result["points"], np.load("out.npy"), atol=1e-6)


def test_vector_column_and_layer_of_the_fit_are_reused(
    run_cli, run_json, run_failing_command, blobs
):
    pd.DataFrame({"v": list(blobs.X)}).to_parquet("a.parquet")
    pd.DataFrame({"v": list(blobs.X[:, :4])}).to_parquet("short.parquet")
    adata = anndata.AnnData(-blobs.X, obsm={"X_pca": blobs.X[:, :3]}, layers={"raw": blobs.X})
    adata.write_h5ad("a.h5ad")
    for data_path, flags in [("a.h5ad", "--layer raw"), ("a.parquet", "")]:
        run_cli(f"embed {data_path} {flags} --method pca --save m -o out.npy")
        assert_allclose(
            run_json(f"transform m {data_path}")["points"], np.load("out.npy"), atol=1e-6
        )
    assert "differ in v[4]" in run_failing_command("transform m short.parquet")


def test_model_saved_from_python_transforms(run_json, frame, blobs):
    model = lowdim.PCA(2).fit(frame[list("edcba")])
    lowdim.save(model, "named")
    expected = model.transform(frame[list("edcba")])
    assert_allclose(run_json("transform named a.csv")["points"], expected, atol=1e-6)
    lowdim.save(model.fit(blobs.X), "unnamed")
    assert_allclose(
        run_json("transform unnamed a.npz")["points"], model.transform(blobs.X), atol=1e-6
    )


def test_mismatched_model_or_file_is_rejected(run_cli, run_failing_command, frame, blobs):
    run_cli("embed a.csv --method pca --save m.csv")
    frame.drop(columns=["b", "d"]).to_csv("new.csv", index=False)
    assert "the file lacks: b, d." in run_failing_command("transform m.csv new.csv")
    assert "would replace m.csv" in run_failing_command("transform m.csv a.csv -o m.csv")
    assert "not a lowdim model" in run_failing_command("transform a.csv m.csv")
    assert "--color needs" in run_failing_command("transform m.csv a.csv --color kind")
    run_cli("embed a.npz --method pca --save m")
    np.save("wide.npy", np.column_stack([blobs.y, blobs.X]))
    assert "5 columns without names, and this one has 6" in run_failing_command(
        "transform m wide.npy"
    )
    lowdim.save(lowdim.KDTree().fit(blobs.X), Path("tree"))
    assert "does not produce an embedding" in run_failing_command("transform tree a.npz")


def test_array_and_sheet_of_the_fit_are_reused_if_present(run_cli, run_json, frame, blobs):
    np.savez("b.npz", X=-blobs.X, scaled=blobs.X)
    with pd.ExcelWriter("b.xlsx") as writer:
        (-pd.concat([frame[list("abcde")]] * 2)).to_excel(writer, sheet_name="all", index=False)
        frame[list("abcde")].to_excel(writer, sheet_name="clean", index=False)
    for data_path, flag, default_path in [
        ("b.npz", "--array scaled", "a.npz"),
        ("b.xlsx", "--sheet clean", "a.csv"),
    ]:
        run_cli(f"embed {data_path} {flag} --method pca --save m -o out.npy")
        for new_path in (data_path, default_path):
            assert_allclose(
                run_json(f"transform m {new_path}")["points"], np.load("out.npy"), atol=1e-6
            )


def test_transpose_is_repeated_if_only_that_matches_the_model(
    run_cli, run_json, run_failing_command, blobs
):
    for name, X in {
        "transposed": blobs.X.T,
        "untransposed": blobs.X,
        "square": blobs.X[:5],
    }.items():
        np.save(name, X)
    run_cli("embed transposed.npy --transpose --method pca --save m -o out.npy")
    for new_path in ("transposed.npy", "untransposed.npy", "square.npy --no-transpose"):
        embedding = run_json(f"transform m {new_path}")["points"]
        assert_allclose(embedding, np.load("out.npy")[: len(embedding)], atol=1e-6)
    assert "both orientations" in run_failing_command("transform m square.npy")


@pytest.mark.parametrize("flags", ["", "--exclude column1"])
def test_sparse_matrix_must_have_the_fitted_column_count(
    run_cli, run_json, run_failing_command, blobs, flags
):
    sparse.save_npz("transposed.npz", sparse.csr_matrix(blobs.X.T))
    sparse.save_npz("wide.npz", sparse.csr_matrix(np.column_stack([blobs.y, blobs.X])))
    run_cli(f"embed transposed.npz --transpose {flags} --method pca --save m -o out.npy")
    assert_allclose(run_json("transform m transposed.npz")["points"], np.load("out.npy"), atol=1e-6)
    assert "5 columns without names, and this one has 6," in run_failing_command(
        "transform m wide.npz"
    )
    assert "and this one has 60," in run_failing_command(
        "transform m transposed.npz --no-transpose"
    )


def test_state_with_only_feature_names_is_sufficient(run_json, blobs):
    model = lowdim.PCA(2).fit(blobs.X)
    write_model(model, Path("m"), PreprocessingState(list("abcde")))
    assert_allclose(run_json("transform m a.csv")["points"], model.transform(blobs.X), atol=1e-6)


def test_columns_are_selected_for_a_model_without_names(
    run_cli, run_json, run_failing_command, blobs
):
    pd.DataFrame(blobs.X, columns=[*"abcd", "target"]).to_csv("new.csv", index=False)
    for flags, X in [
        ("--include target", blobs.X),
        ("--exclude target", blobs.X[:, :4]),
        ("--columns a,b,c", blobs.X[:, :3]),
    ]:
        lowdim.save(model := lowdim.PCA(2).fit(X), "m")
        assert_allclose(
            run_json(f"transform m new.csv {flags}")["points"], model.transform(X), 1e-5
        )
    run_cli("embed a.csv --method pca --save m")
    assert "stores the names of its columns" in run_failing_command("transform m a.csv --exclude a")


def test_device_is_passed_only_to_models_that_have_it(run_cli, run_failing_command):
    assert "device is not a parameter" in run_failing_command(
        "embed a.npz --method mds -o m.npy --device cpu"
    )
    run_cli("embed a.npz --method columns --save m")
    assert "device is not a parameter" in run_failing_command("transform m a.npz --device cpu")
    assert "invalid" in run_failing_command("embed a.npz --method vae -o m.npy --device invalid")
