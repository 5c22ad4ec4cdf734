"""Tests the docs' examples, the example programs and the built package."""

import doctest
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import rowsparse as rs
from tests.support.paths import ROOT
from tests.support.processes import output_of, start_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```(python|pycon)\n(.*?)```", re.DOTALL)
# `make test-integrations` installs all but the last, which has no wheel for the newest Python.
OPTIONAL = ("sentence_transformers", "pykeen", "recbole", "torchrec", "faiss", "onnxruntime")


def marks_of(page):
    code = "".join(code for _, code in BLOCK.findall(page.read_text()))
    return [pytest.mark.triton] if 'use_backend("triton")' in code else []


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=marks_of(page))
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
def test_examples_in_the_docs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))  # where PyKEEN writes
    if page.name == "language-models.md":
        pytest.importorskip("transformers.models.qwen4_moe")  # which earlier releases lack
    names = {"__name__": "__main__"}
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    for language, code in BLOCK.findall(page.read_text()):
        if any(name in code and not find_spec(name) for name in OPTIONAL):
            continue
        if language == "python":
            exec(code, names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert not runner.run(session, clear_globs=False).failed
            names = session.globs


def test_docs_name_everything_public_and_link_to_real_files():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in rs.__all__ if not re.search(rf"\b{name}\b", text)] == []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for link in re.findall(r"\]\((?!http)([^)#]+)", prose):
            assert (page.parent / link).exists(), link


def last_figure(example, *args):
    command = [sys.executable, ROOT / "examples" / example, *args]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "StorageFallbackWarning" not in done.stderr
    name, _, figure = done.stdout.splitlines()[-1].rpartition(" ")
    return name, float(figure)


def test_demo_beats_the_linear_model():
    name, figure = last_figure("factorization_machine.py")
    assert name == "test RMSE"
    assert 37 < figure <= 37.6


def test_demo_classifies_a_libsvm_file(rng, tmp_path):
    from sklearn.datasets import dump_svmlight_file

    x = rng.random((4000, 20)) < 0.3
    unscaled = np.c_[x, 200_000 * rng.random(4000)]
    dump_svmlight_file(unscaled, (x[:, 0] ^ x[:, 1]) * 1, str(tmp_path / "xor"))
    name, figure = last_figure("factorization_machine.py", tmp_path / "xor", "--epochs", "10")
    assert name == "test AUC"
    assert figure > 0.95


@pytest.mark.parametrize(
    ("test", "cause"),
    [("1 1:1\n2 2:1", "labels"), ("0 1:nan\n1 2:1", "NaN"), ("0 4294967290:1", "feature number")],
)
def test_demo_names_what_is_wrong_with_a_file(test, cause, tmp_path, monkeypatch, capsys):
    (tmp_path / "train").write_text("0 1:1\n1 2:1")
    (tmp_path / "test").write_text(test)
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "train"), str(tmp_path / "test")])
    with pytest.raises(SystemExit):
        runpy.run_path(ROOT / "examples" / "factorization_machine.py", run_name="__main__")
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("classes", "options"), [(5, []), (5, ["--lr", "1"]), (2, ["--lr", "1"])])
def test_demo_does_not_diverge_silently(classes, options, rng, tmp_path, monkeypatch, capsys):
    from sklearn.datasets import dump_svmlight_file

    dump_svmlight_file(rng.random((500, 100)), np.arange(500) % classes, str(tmp_path / "noise"))
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "noise"), *options])
    try:
        runpy.run_path(ROOT / "examples" / "factorization_machine.py", run_name="__main__")
    except SystemExit as error:
        assert "--lr" in error.code
        ours, constant = map(float, re.findall(r"(?:is|gives) (\d[\d.e+]*\d)", error.code))
        assert options or ours < 1.05 * constant  # Noise can leave a sound model just behind.
    else:
        constant, ours = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines()[-2:])
        assert not options and ours <= constant


def test_two_towers_beat_popularity():
    name, figure = last_figure("two_towers.py", "--epochs", "1")
    assert name == "two towers: recall@50" and figure > 0.4


def test_recommender_learns_the_same_both_ways(tmp_path):
    options = ["--rows", "20000", "--steps", "60", "--plot", tmp_path / "plot.png"]
    command = [sys.executable, ROOT / "examples" / "recommender.py", *options]
    lines = subprocess.check_output(command, text=True).splitlines()
    mean, dense, sparse = (float(line.split()[-1]) for line in lines)
    assert sparse == pytest.approx(dense, abs=0.1)
    assert sparse < 43 < mean
    assert (tmp_path / "plot.png").stat().st_size


def test_the_click_model_learns_the_same_three_ways():
    command = [sys.executable, ROOT / "examples" / "click_model.py", "--batch", "1024"]
    lines = subprocess.check_output(command, text=True).splitlines()
    plain, *ours = (float(line.split()[-1]) for line in lines)
    assert plain > 0.75 and ours == pytest.approx([plain] * 2, abs=0.003)


def test_the_servers_auc_follows_that_of_ranks_that_train_and_resume():
    command = [sys.executable, ROOT / "examples" / "train_and_serve.py", "--flights", "34000"]
    lines = subprocess.check_output(command, text=True, timeout=240).splitlines()
    trainer, server = map(float, re.findall(r"0\.\d+", lines[-1]))
    assert "2 ranks resume" in lines and trainer > 0.65
    assert server == pytest.approx(trainer, abs=0.005)


def test_the_sampled_softmax_example_learns_what_households_buy(rng, tmp_path, capsys):
    import pandas as pd

    households = rng.integers(100, size=20_000)
    products = 2**60 + 5 * households + rng.integers(5, size=20_000)
    products[-2000::2] = 2**60 + 5 * (households[-2000::2] ^ 1)  # which a neighbour buys
    products[:-2000:10] = 2**60 + 5 * (households[:-2000:10] ^ 1) + 1
    purchases = pd.DataFrame({"household_id": -households, "product_id": products})
    main = runpy.run_path(ROOT / "examples" / "next_purchase.py")["main"]
    main(purchases.assign(transaction_timestamp=0), tmp_path)
    *lines, last = capsys.readouterr().out.splitlines()
    popular, *figures = map(float, re.findall(r"\d\.\d+", "\n".join(lines)))
    recalls = np.reshape(figures, (3, 3))
    assert popular < 0.1 and recalls.min() > 0.5
    assert (recalls[:, 2] >= recalls[:, 1]).all() and np.allclose(*recalls[1:], atol=0.02)
    household, *best = map(int, re.findall(r"-?\d+", last))
    earlier = products[:-2000][households[:-2000] == -household]
    assert len(set(best) & (set(products) - set(earlier))) == 5


def test_the_word_vectors_example_finds_the_words_of_one_topic(rng):
    sentences = [[f"{k % 20} {n}" for n in rng.integers(20, size=50)] for k in range(1000)]
    words, vectors = runpy.run_path(ROOT / "examples" / "word_vectors.py")["train"](
        sentences, 2, 512
    )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    topics, nearest = (
        np.array([x.split()[0] for x in words]),
        (vectors @ vectors.T).argsort()[:, -2],
    )
    assert (topics[nearest] == topics).mean() > 0.95


@pytest.mark.parametrize(("batch", "cause"), [(2**15, "risen"), (10**7, "more than")])
def test_the_word_vectors_example_refuses_too_large_a_batch(batch, cause, rng):
    sentences = [list(rng.zipf(1.2, 200) % 3000) for _ in range(300)]
    with pytest.raises(SystemExit, match=cause):
        runpy.run_path(ROOT / "examples" / "word_vectors.py")["train"](sentences, 3, batch)


@pytest.fixture(scope="module")
def ngram_memory():
    return runpy.run_path(ROOT / "examples" / "ngram_memory.py")


def test_the_ngram_example_learns_a_text_both_ways(ngram_memory, rng, tmp_path, capsys):
    phrases = [f"a{k} b{k} c{k} d{k}" for k in range(8)]
    speeches = [" ".join(rng.choice(phrases, 50)) for _ in range(20)]
    options = ["--rows", "50000", "--steps", "20", "--plot", str(tmp_path / "plot.png")]
    ngram_memory["main"](speeches, options)
    plain, with_table = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines())
    entropy = np.log(8) / 4  # which only a model that saw its targets could beat
    assert entropy - 0.02 < min(plain, with_table) < max(plain, with_table) < 1
    assert (tmp_path / "plot.png").stat().st_size


def test_the_ngram_example_sees_neither_later_tokens_nor_held_out_speeches(ngram_memory):
    import torch

    model, tokens = ngram_memory["LanguageModel"](50, 1000), torch.arange(64).repeat(2, 1) % 49
    torch.nn.init.normal_(model.ngrams.weight)
    tokens[1, 30:] += 1
    scores, changed = model(tokens)
    assert torch.allclose(scores[:30], changed[:30], atol=1e-5)
    assert not torch.allclose(scores[30], changed[30], atol=1e-2)
    training, validation = ngram_memory["split"]([f"w{k} " * 100 for k in range(20)])
    assert training.unique().tolist() == list(range(1, 19)) and not validation.any()


def test_triton_is_required_only_on_linux():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    found = [x for extra in extras.values() for x in extra if x.startswith("triton")]
    assert found and all(x.endswith("; sys_platform == 'linux'") for x in found)


def test_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src" / "rowsparse", source / "src" / "rowsparse")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    options = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    code = f"""
        import sys; sys.path.insert(0, {str(site)!r})
        import rowsparse as rs
        print(rs.__file__, rs.square_sum(rs.RowSparseArray([1.0, 2.0], [3, 3], 5)))
    """
    path, total = output_of(start_python(code)).rsplit(" ", 1)
    assert Path(path).with_name("py.typed").is_relative_to(site)
    assert Path(path).with_name("py.typed").exists()
    assert np.float64(total) == 9
