"""The thesis's tables 4.1 to 4.3, by subject, from a Sleep-EDF download or from per-epoch features."""

import functools
from pathlib import Path

import numpy as np
import scipy.ndimage
import scipy.signal
import scipy.stats
from common import parser, print_header, print_row, remembered
from sklearn.ensemble import HistGradientBoostingClassifier

from keras_ocrnn.applications import sleep, splits
from keras_ocrnn.applications.evaluation import Evaluation


def boosted_trees(nights, folds):
    """On each epoch's features, or its spectrum, as they are and against the night's, and smoothed over neighbours."""

    def describe(night):
        x = night.x if night.x.shape[1] != 3000 else scipy.signal.welch(night.x, nperseg=100)[1][:, :35]
        ranks = scipy.stats.rankdata(x, axis=0) / len(x)
        return np.hstack([x, ranks, *(scipy.ndimage.gaussian_filter1d(ranks, width, 0) for width in (1, 4, 16))])

    x, y = np.concatenate([describe(night) for night in nights]), np.concatenate([night.targets for night in nights])
    subjects = np.repeat([night.subject for night in nights], [len(night.x) for night in nights])
    fold, scores = splits.folds(subjects, folds), np.zeros((len(y), 5))
    for number in range(folds):
        known = (fold != number) & (y >= 0)
        trees = HistGradientBoostingClassifier(max_iter=150, max_features=0.1, max_bins=63, early_stopping=False).fit(
            x[known], y[known]
        )
        scores[np.ix_(fold == number, trees.classes_)] = trees.predict_proba(x[fold == number])
    return Evaluation(sleep.STAGES, y, scores.argmax(1), scores, subjects).subset(y >= 0)


def main():
    options = parser(__doc__, cells=("orRNN", "pdRNN", "scoRNN", "LSTM"))
    options.add_argument("data", type=Path, help="a folder of PSG and hypnogram files, or of .npz files")
    options.add_argument("--size", choices=["small", "thesis"], default="small", help="table 4.1 has the second")
    options.add_argument("--causal", action="store_true")
    options = options.parse_args()
    nights, folds = sleep.read_nights(options.data), 2 if options.quick else 5
    folder = (
        options.runs / f"sleep-{options.data.name}-{options.size}{'-causal' * options.causal}{'-quick' * options.quick}"
    )
    settings = {"size": options.size, "causal": options.causal}
    features = None if nights[0].x.shape[1] == 3000 else 2 * nights[0].x.shape[1]

    def measure(name):
        if name == "boosted trees":
            found, size = boosted_trees(nights, folds), ""
        else:
            found = sleep.cross_validate(nights, folds, cell=name, steps=1 if options.quick else None, **settings)
            size = f"{sleep.build_model(name, features=features, **settings).count_params():,}"
        folder.mkdir(parents=True, exist_ok=True)
        found.plot().savefig(folder / f"{name}.png")
        loss = -np.log(found.scores[np.arange(len(found.truth)), found.truth] + 1e-9).mean()
        return found.summary() | {"size": size, "loss": float(loss)}

    print_header("model", "parameters", "accuracy", "macro-F1", "kappa", "loss", *(f"F1 {s}" for s in sleep.STAGES))
    counts = np.bincount(np.concatenate([night.targets[night.targets >= 0] for night in nights]))
    print_row("most frequent stage", 0, f"{counts.max() / counts.sum():.1%}", *[""] * 8)
    for name in "boosted trees", *options.cells:
        s = remembered(folder / f"{name}.json", functools.partial(measure, name))
        overall = f"{s['accuracy']:.1%}", f"{100 * s['macro_f1']:.1f}", f"{s['kappa']:.3f}", f"{s['loss']:.3f}"
        print_row(name, s["size"], *overall, *(f"{100 * f1:.1f}" for f1 in s["class_f1"]))


if __name__ == "__main__":
    main()
