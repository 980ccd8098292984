"""Voice screening on the Saarbrücken recordings of /a/, by speaker, and the thesis's protocol beside it."""

import csv
import functools
from pathlib import Path

import keras
import numpy as np
from common import LAYERS, parser, print_header, print_row, remembered
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import keras_ocrnn as ko
from keras_ocrnn.applications import splits, voice
from keras_ocrnn.applications.evaluation import Evaluation


def cepstra(clips, **settings):
    layer = ko.MFCC(16000, **settings)
    return [np.array(layer(voice.read_audio(clip.file, 16000)[None])[0]) for clip in clips]


def baseline(x, clips, folds, kernel):
    y, speakers = np.array([int(clip.label) for clip in clips]), np.array([clip.speaker for clip in clips])
    svm = make_pipeline(StandardScaler(), SVC(kernel=kernel, class_weight="balanced"))
    split = PredefinedSplit(splits.folds(speakers, folds, y))
    scores = cross_val_predict(svm, x, y, cv=split, method="decision_function")
    return Evaluation("01", y, (scores > 0).astype(int), np.c_[-scores, scores], speakers)


def matched(truth, values, most):
    """The indices of pairs, one of each class, whose values differ by at most `most`. No clip is used twice."""
    free, pairs = list(np.flatnonzero(truth == 1)), []
    for i in np.random.default_rng(0).permutation(np.flatnonzero(truth == 0)):
        if free and abs(values[j := min(free, key=lambda j, i=i: abs(values[j] - values[i]))] - values[i]) <= most:
            free.remove(j)
            pairs += [i, j]
    return np.array(pairs, int)


def compare(task, clips, facts, options, folder):
    folds, steps = (2, 1) if options.quick else (5, None)
    age, session = (np.array([float(facts[clip.file][name]) for clip in clips]) for name in ("age", "session"))
    ours = functools.partial(voice.cross_validate, clips, folds, steps=steps)
    contenders = {
        "age alone": lambda: baseline(age[:, None], clips, folds, "linear"),
        "session number alone": lambda: baseline(session[:, None], clips, folds, "linear"),
        "MFCC + SVM": lambda: baseline([np.r_[c.mean(0), c.std(0)] for c in cepstra(clips)], clips, folds, "rbf"),
        **{cell: functools.partial(ours, cell) for cell in options.cells},
    }
    if not options.quick:
        contenders |= {"orRNN, plain MFCC": lambda: ours(periodicity=False), "orRNN, from 60 Hz": lambda: ours(fmin=60)}

    def measure(name):
        found = contenders[name]()
        subsets = [found.subset(matched(found.truth, *rule)) for rule in ((age, 2), (session, 100))]
        return found.summary(intervals=True) | {"matched": [(part.auc(), len(part.truth)) for part in subsets]}

    print()
    print_header(task, "AUC (95%)", "balanced accuracy", "AUC, ages matched (clips)", "AUC, sessions matched (clips)")
    for name in contenders:
        s = remembered(folder / f"{task}-{name}.json", functools.partial(measure, name))
        auc = "{:.3f} ({:.2f} to {:.2f})".format(s["auc"], *s["auc_interval"])
        print_row(name, auc, f"{s['balanced_accuracy']:.3f}", *("{:.3f} ({})".format(*part) for part in s["matched"]))


def thesis_protocol(clips, epochs):
    """Each frame's 60 coefficients are one sequence. Returns the frames' accuracy and AUC, pooled and by speaker."""
    frames = cepstra(clips, coefficients=60, mels=64, hop=64)
    owner = np.repeat(np.arange(len(clips)), list(map(len, frames)))
    x, labels = np.concatenate(frames), np.array([int(clip.label) for clip in clips])
    y = labels[owner]

    def scores(held):
        keras.utils.set_random_seed(0)
        z = ((x - x[~held].mean(0)) / x[~held].std(0))[..., None]
        model = keras.Sequential([keras.Input((60, 1)), LAYERS["orRNN"](50), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(3e-3), keras.losses.BinaryCrossentropy(from_logits=True))
        model.fit(z[~held], y[~held], 40, epochs, verbose=0)
        return np.array(model(z[held]))[:, 0]

    held, apart = splits.hold_out(np.arange(len(y)), 0.2), np.zeros(len(y))
    fold = splits.folds(np.arange(len(clips)), int(labels.sum()), labels)[owner]
    for number in np.unique(fold):
        apart[fold == number] = scores(fold == number)
    results = {"frames pooled, split 4:1": (y[held], scores(held)), "by speaker": (y, apart)}
    return {name: (np.mean((s > 0) == t), np.mean(t == 0), roc_auc_score(t, s)) for name, (t, s) in results.items()}


def main():
    options = parser(__doc__, cells=("orRNN", "pdRNN", "scoRNN", "LSTM"))
    options.add_argument("labels", type=Path, help="a CSV file of file, speaker, pathological, polyp, age and session")
    options = options.parse_args()
    folder = options.runs / f"voice{'-quick' * options.quick}"
    with options.labels.open(encoding="utf-8") as file:
        facts = {options.labels.parent / row["file"]: row for row in csv.DictReader(file)}
    clips = voice.read_labels(options.labels, label_column="pathological")
    polyps = [clip for clip in clips if clip.label == "0" or facts[clip.file]["polyp"] == "1"]
    compare("pathological against healthy", clips, facts, options, folder)
    compare("polyps against healthy", polyps, facts, options, folder)

    # The first speakers of the thesis's ages, with one recording each.
    young = list({c.speaker: c for c in polyps if 21 <= float(facts[c.file]["age"]) <= 50}.values())
    twelve = [c for c in young if c.label == "1"][: 2 if options.quick else 4] + [c for c in young if c.label == "0"][
        :8
    ]
    print()
    print_header(f"the thesis's protocol, {len(twelve)} speakers", "accuracy on frames", "always healthy", "AUC")
    found = remembered(folder / "thesis.json", lambda: thesis_protocol(twelve, 1 if options.quick else 30))
    for name, (accuracy, healthy, auc) in found.items():
        print_row(name, f"{accuracy:.1%}", f"{healthy:.1%}", f"{auc:.3f}")


if __name__ == "__main__":
    main()
