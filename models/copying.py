"""The copying task, with plain `compile("adam")`: the thesis's cells, or else the layers' defaults."""

import functools

import figures
import keras
import numpy as np
from common import LAYERS, Run, parser, print_header, print_row, trained_parameters

import keras_ocrnn as ko

BATCH, ROUND = 32, 100
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
VALIDATION_SEED, TEST_SEED = 10**6, 10**6 + 2  # Training rounds are seeded 0, 1, ...


def build(cell, units, **options):
    layer = LAYERS[cell](units, return_sequences=True, **options)
    model = keras.Sequential([keras.Input((None, 10)), layer, keras.layers.Dense(9)])
    model.compile("adam", LOSS)
    return model


def score(data, model):
    """The cross-entropy over all steps, and the share of symbols recalled."""
    x, y = data
    logits = np.concatenate([model.predict_on_batch(x[i : i + BATCH]) for i in range(0, len(x), BATCH)])
    return {"loss": float(LOSS(y, logits)), "recall": float(np.mean((logits.argmax(2) == y)[y > 0]))}


def main():
    options = parser(__doc__)
    options.add_argument("--units", type=int, default=190)
    options.add_argument("--delays", type=int, nargs="+", default=[1000, 2000])
    options.add_argument("--symbols", type=int, default=10)
    options.add_argument("--steps", type=int, default=4000, help="the most training steps")
    options.add_argument(
        "--until",
        choices=["recall", "loss"],
        default="recall",
        help="stop at a validation recall above `--recall`, or at a loss of 8%% of the baseline",
    )
    options.add_argument("--recall", type=float, default=0.9997, help="the validation recall that ends training")
    options.add_argument("--seed", type=int, default=0, help="for the initial weights")
    options.add_argument("--default-memory", action="store_true", help='in place of memory="lossless"')
    options = options.parse_args()
    memory, suffix = ({"memory": None}, "-default") if options.default_memory else ({}, "")
    units, delays, rounds, steps = (
        (8, [5], 2, 2) if options.quick else (options.units, options.delays, options.steps // ROUND, ROUND)
    )

    print_header(
        f"n = {units}, {options.symbols} symbols",
        "T",
        "trained parameters",
        "steps",
        "test recall",
        "test cross-entropy",
        "baseline",
    )
    runs = {}
    for delay in delays:
        make, baseline = (
            functools.partial(ko.tasks.copying, delay=delay, symbols=options.symbols),
            ko.tasks.copying_baseline(delay, options.symbols),
        )
        validate = functools.partial(score, make(1024, seed=VALIDATION_SEED))
        runs[delay] = {}
        for cell in options.cells:
            run = Run(
                options.runs / f"copying-{options.symbols}-{delay}-{cell}-{units}{suffix}-{options.seed}",
                functools.partial(build, cell, units, **memory),
                options.seed,
            )
            runs[delay][cell] = run.train(
                rounds,
                BATCH,
                lambda index, make=make: make(steps * BATCH, seed=index),
                validate,
                lambda row, goal=0.08 * baseline: (
                    row["recall"] > options.recall if options.until == "recall" else row["loss"] < goal
                ),
            )
            test = run.test(lambda model, make=make: score(make(1024, seed=TEST_SEED), model))
            print_row(
                cell,
                delay,
                trained_parameters(run.model),
                run.step,
                f"{test['recall']:.2%}",
                f"{test['loss']:.5f}",
                f"{baseline:.5f}",
            )
    baselines = functools.partial(ko.tasks.copying_baseline, symbols=options.symbols)
    figures.draw(runs, options, ("2.1", "2.4", "2.6"), "validation cross-entropy", baselines)


if __name__ == "__main__":
    main()
