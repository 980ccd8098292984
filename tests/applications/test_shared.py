"""What the applications have in common."""

import io
import json
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import keras_ocrnn as ko
from keras_ocrnn.applications import batch, needing, scoped, splits, tables
from keras_ocrnn.applications.evaluation import Evaluation
from keras_ocrnn.applications.voice import Classifier


def guesses(classes, seed, count=60):
    rng = np.random.default_rng(seed)
    truth = np.arange(count) % classes
    scores = (rng.random((count, classes)) + 0.4 * np.eye(classes)[truth]).round(1)
    return Evaluation([f"${k}$^" for k in range(classes)], truth, scores.argmax(1), scores, np.arange(count))


@given(st.integers(2, 5), st.integers(0, 99))
def test_scores_equal_scikit_learns(classes, seed):
    found = guesses(classes, seed)
    pair, summary = (found.truth, found.predicted), json.loads(json.dumps(found.summary()))
    areas = metrics.roc_auc_score(np.eye(classes)[found.truth], found.scores, average=None)
    assert summary["auc"] == pytest.approx(areas[1] if classes == 2 else areas.mean())
    assert summary["kappa"] == pytest.approx(metrics.cohen_kappa_score(*pair))
    assert summary["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert summary["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pair))
    assert summary["confusion"] == metrics.confusion_matrix(*pair).tolist()


def test_repeating_a_persons_recording_does_not_narrow_the_interval():
    found = guesses(2, 0)
    low, high = found.intervals()["auc_interval"]
    assert low < found.auc() < high < low + 0.4
    assert found.subset(np.tile(np.arange(60), 5)).intervals()["auc_interval"] == pytest.approx([low, high])
    found.plot().savefig(io.BytesIO())


@given(st.integers(0, 99), st.booleans())
def test_no_group_is_in_two_folds(seed, stratified):
    groups = np.random.default_rng(seed).integers(12, size=80)
    fold = splits.folds(groups, 4, groups % 2 if stratified else None, seed)
    assert len(set(zip(groups, fold, strict=True))) == len(set(groups))
    assert set(fold) == {0, 1, 2, 3}


def test_formulas_stay_text():
    tables.write_rows(file := io.StringIO(), ["=a"], [["@b,c", -1, -0.5]])
    assert file.getvalue() == "'=a\n\"'@b,c\",-1,-0.5\n"


def test_parallel_work_keeps_its_order_and_reads_only_a_little_ahead():
    items = iter(range(10_000))
    results = batch.in_parallel(lambda n: n * n, items)
    assert [next(results) for _ in range(3)] == [0, 1, 4]
    assert next(items) < 1000


def test_a_missing_extra_names_its_command():
    with pytest.raises(ImportError, match=r'absent_package.*pip install "\.\[sleep\]"'), needing("sleep"):
        import absent_package  # noqa: F401


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a model folder"),
        ("[]", "not a model folder"),
        ('{"application": "sleep", "format": 1}', "ocrnn sleep"),
        ('{"application": "voice", "format": 2}', "Upgrade"),
        ('{"application": "voice", "format": 1}', "classes"),
        ('{"application": "voice", "format": 1, "classes": [], "sample_rate": "x", "lowest_levels": {}}', "rate"),
    ],
)
def test_other_folders_are_refused(content, message, tmp_path):
    (tmp_path / "settings.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        Classifier.load(tmp_path)


def test_a_block_s_seed_and_filters_end_with_it():
    state, filters = random.getstate(), warnings.filters[:]
    kernels = []
    for _ in range(2):
        with scoped.seeded(3), scoped.ignoring(UserWarning):
            layer = ko.OrRNN(8)
            layer.build((None, None, 2))
            warnings.warn("Unseen", stacklevel=1)
        kernels.append(layer.get_weights())
    np.testing.assert_equal(*kernels)
    assert (random.getstate(), warnings.filters) == (state, filters)


def test_nothing_else_changes_a_global_generator_or_filter():
    root = Path(ko.__file__).parents[1]
    lasting = re.compile(r"set_random_seed\(|set_seed\(|random\.seed\(|filterwarnings\(|simplefilter\(")
    files = [path for package in ("keras_ocrnn", "spektral_ext") for path in (root / package).rglob("*.py")]
    assert [path.name for path in files if lasting.search(path.read_text(encoding="utf-8"))] == ["scoped.py"]
