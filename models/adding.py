"""The adding task."""

import functools

import figures
import keras
from common import LAYERS, Run, batches, parser, print_header, print_row, trained_parameters

import keras_ocrnn as ko

BATCH, ROUND = 32, 500
VALIDATION_SEED, TEST_SEED = 10**6, 10**6 + 1  # Training rounds are seeded 0, 1, ...


def build(cell, units, steps):
    model = ko.OCRNNModel([keras.Input((None, 2)), LAYERS[cell](units), keras.layers.Dense(1)])
    rate = keras.optimizers.schedules.CosineDecay(3e-3, steps)
    model.compile(keras.optimizers.Adam(rate, beta_2=0.99, global_clipnorm=1), "mse")
    return model


def score(data, model):
    return {"loss": float(model.evaluate(batches(data, 250), verbose=0))}


def main():
    options = parser(__doc__)
    options.add_argument("--units", type=int, default=64)
    options.add_argument("--lengths", type=int, nargs="+", default=[200, 400, 800])
    options.add_argument("--steps", type=int, default=20000, help="the most; it stops at a validation error of 0.008")
    options = options.parse_args()
    units, lengths, rounds, steps = (
        (8, [6], 2, 2) if options.quick else (options.units, options.lengths, options.steps // ROUND, ROUND)
    )

    print_header(f"n = {units}", "T", "trained parameters", "steps", "test MSE", "baseline")
    runs = {}
    for length in lengths:
        make = functools.partial(ko.tasks.adding, length=length)
        validate = functools.partial(score, make(2000, seed=VALIDATION_SEED))
        runs[length] = {}
        for cell in options.cells:
            run = Run(
                options.runs / f"adding-{length}-{cell}-{units}-{rounds}",
                functools.partial(build, cell, units, rounds * steps),
            )
            runs[length][cell] = run.train(
                rounds,
                BATCH,
                lambda index, make=make: make(steps * BATCH, seed=index),
                validate,
                lambda row: row["loss"] < 0.008,
            )
            test = run.test(lambda model, make=make: score(make(10000, seed=TEST_SEED), model))
            print_row(
                cell,
                length,
                trained_parameters(run.model),
                run.step,
                f"{test['loss']:.4f}",
                f"{ko.tasks.ADDING_BASELINE:.3f}",
            )
    figures.draw(runs, options, ("2.2", "2.3", "2.5"), "validation MSE", lambda length: ko.tasks.ADDING_BASELINE)


if __name__ == "__main__":
    main()
