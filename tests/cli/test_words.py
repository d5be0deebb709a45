from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_separated, make_blobs
from numpy.testing import assert_array_equal

import lowdim
from lowdim.cli.app import run_command


@pytest.mark.parametrize(
    ("method", "name"), [("skipgram", "v.txt"), ("svd", "v.bin"), ("glove", "v.vec")]
)
def test_word_vectors_are_trained_and_then_embedded(method, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    lines = (" ".join(f"{i % 2}{w:02}" for w in rng.integers(20, size=8)) for i in range(2000))
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    command = f"words corpus.txt -o {name} --method {method} --n-components 6 --seed 0 --save m"
    settings = "" if method == "glove" else " --set sample=0 --set negative=1"
    assert run_command((command + settings).split()) == 0
    assert_array_equal(lowdim.load_vectors(name).vectors_, lowdim.load("m").vectors_)
    assert run_command(f"embed {name} -o out.csv --metric cosine --seed 0".split()) == 0
    table = pd.read_csv("out.csv", dtype={"word": str})
    assert_separated(table[["umap1", "umap2"]].to_numpy(), table["word"].str[0].to_numpy())


def test_empty_corpus_leaves_no_file(tmp_path, capsys):
    (corpus := tmp_path / "corpus.txt").write_text("")
    assert run_command(["words", str(corpus), "-o", str(tmp_path / "v.txt")]) == 1
    assert "0 words" in capsys.readouterr().err
    assert not (tmp_path / "v.txt").exists()


def test_failure_to_save_the_model_preserves_the_previous_vectors(run_failing_command, monkeypatch):
    def raise_disk_full(*args):
        raise OSError(28, "No space left on device")

    np.savetxt("corpus.txt", np.arange(400).reshape(-1, 8) % 10, "w%d")
    Path("v.txt").write_text("previous")
    monkeypatch.setattr("lowdim.io.models.format.atomic_write", raise_disk_full)
    assert "No space" in run_failing_command("words corpus.txt -o v.txt --save m --n-jobs 1")
    assert "set twice" in run_failing_command(
        "words corpus.txt -o v.txt --seed 1 --set random_state=2"
    )


@pytest.mark.parametrize("method", ["autoencoder", "vae", "parametric"])
def test_neural_methods_embed_and_transform(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = make_blobs()
    np.save("X.npy", X)
    assert (
        run_command(
            f"embed X.npy -o Y.npy --method {method} --set max_epochs=60 --seed 0 --save m".split()
        )
        == 0
    )
    assert run_command(["transform", "m", "X.npy", "-o", "Z.npy"]) == 0
    assert_separated(np.load("Y.npy"), y)
    assert_array_equal(np.load("Z.npy"), np.load("Y.npy"))
