"""The scores and plots of a classifier's held-out predictions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import metrics

from keras_ocrnn.diagnostics.plots import new_figure

_RESAMPLES = 500


def _scores(confusion: np.ndarray) -> dict[str, Any]:
    """Means are over the classes that occur."""
    hits, true, said = np.diag(confusion), confusion.sum(1), confusion.sum(0)
    recall, f1 = hits / np.maximum(true, 1), 2 * hits / np.maximum(true + said, 1)
    accuracy, chance = hits.sum() / true.sum(), (true / true.sum()) @ (said / true.sum())
    scores = {
        "accuracy": accuracy,
        "balanced_accuracy": recall[true > 0].mean(),
        "macro_f1": f1[true + said > 0].mean(),
        "kappa": (accuracy - chance) / max(1 - chance, 1e-12),
        "class_f1": f1,
    }
    return scores | ({"f1": f1[1], "sensitivity": recall[1], "specificity": recall[0]} if len(hits) == 2 else {})


@dataclasses.dataclass
class Evaluation:
    """Predictions beside the truth. Of two classes, the second is the positive one.

    Attributes:
        classes: The names of the classes.
        truth: The index of each item's class.
        predicted: The index of the class it was given.
        scores: (items, classes), higher for a likelier class.
        groups: The person or photograph that each item comes from.
    """

    classes: Sequence[str]
    truth: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    groups: np.ndarray

    def subset(self, keep: np.ndarray) -> Evaluation:
        return Evaluation(self.classes, self.truth[keep], self.predicted[keep], self.scores[keep], self.groups[keep])

    def confusion(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Counts, with the truth in rows."""
        n = len(self.classes)
        return np.bincount(self.truth * n + self.predicted, weights, n * n).reshape(n, n)

    def _curves(self) -> list[int]:
        present = np.unique(self.truth).tolist()
        return [] if len(present) < 2 else [1] if len(self.classes) == 2 else present

    def auc(self, weights: np.ndarray | float = 1.0) -> float:
        """For more than two classes, the mean of each against the rest."""
        areas = []
        for k in self._curves():
            _, rank = np.unique(self.scores[:, k], return_inverse=True)
            good, bad = (np.bincount(rank, side * weights) for side in (self.truth == k, self.truth != k))
            if good.sum() and bad.sum():
                areas.append(good @ (np.cumsum(bad) - bad / 2) / good.sum() / bad.sum())
        return float(np.mean(areas)) if areas else np.nan

    def intervals(self) -> dict[str, list[float]]:
        """95% intervals, from drawing whole groups with replacement."""
        names, index = np.unique(self.groups, return_inverse=True)
        draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), _RESAMPLES)
        found = [(self.auc(n[index]), _scores(self.confusion(n[index]))["balanced_accuracy"]) for n in draws]
        low_high = np.nanquantile(found, [0.025, 0.975], 0).T.tolist()
        return dict(zip(("auc_interval", "balanced_accuracy_interval"), low_high, strict=True))

    def summary(self, intervals: bool = False) -> dict[str, Any]:
        """Every score, as JSON takes it. `baseline_accuracy` is that of always naming the largest class."""
        confusion = self.confusion()
        found = {name: value.tolist() for name, value in _scores(confusion).items()}
        baseline = float(confusion.sum(1).max() / confusion.sum())
        found |= {"auc": self.auc(), "baseline_accuracy": baseline} | (self.intervals() if intervals else {})
        return found | {"classes": list(self.classes), "confusion": confusion.tolist()}

    def plot(self) -> Any:
        """A figure of the confusion matrix and the ROC curves."""
        figure = new_figure(10, 4.6)
        left, right = figure.subplots(1, 2)
        names = [name.replace("$", r"\$") for name in self.classes]
        metrics.ConfusionMatrixDisplay(self.confusion(), display_labels=names).plot(
            ax=left, cmap="Blues", colorbar=False, values_format="d"
        )
        for k in self._curves():
            false, true, _ = metrics.roc_curve(self.truth == k, self.scores[:, k])
            right.plot(false, true, label=f"{names[k]}: AUC {metrics.auc(false, true):.4f}")
        right.plot([0, 1], [0, 1], ":", color="0.5", label="guessing")
        right.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
        right.legend(loc="lower right")
        return figure
