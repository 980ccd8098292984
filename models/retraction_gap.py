"""Why orRNN and pdRNN can trail scoRNN on copying: the initial angles, or the speed of rotation?

T = 1,000, n = 100, 900 steps of RMSprop at 1e-3. The papers' rate of 1e-4 on Ω turns a Cayley
plane by 2e-4 radians a step, and the others by half of that.
"""

import functools
import itertools

import keras
import numpy as np
from common import LAYERS, Run, parser, print_header, print_row
from copying import BATCH, LOSS, VALIDATION_SEED, score

import keras_ocrnn as ko


def build(cell, units, angles, radians):
    initializer = ko.BlockDiagonal("cayley") if angles == "eq. 2.26" else "block_diagonal"
    layer = LAYERS[cell](units, return_sequences=True, recurrent_initializer=initializer)
    model = ko.OCRNNModel([keras.Input((None, 10)), layer, keras.layers.Dense(9)])
    # A stored unit of Ω is 0.2 radians.
    model.compile("rmsprop", LOSS, recurrent_optimizer=keras.optimizers.RMSprop(radians / 0.2), rebase_every=None)
    return model


def main():
    options = parser(__doc__).parse_args()
    units, delay, steps, seeds = (8, 5, 2, 1) if options.quick else (100, 1000, 300, 3)
    validate = functools.partial(score, ko.tasks.copying(256, delay, seed=VALIDATION_SEED))
    settings = [
        *itertools.product(["orRNN", "pdRNN"], ["eq. 2.26", "uniform"], [1e-4, 2e-4]),
        ("scoRNN", "uniform", 1e-4),
        ("scoRNN", "uniform", 2e-4),
    ]
    print_header("cell", "initial angles", "radians per step", "validation recall: mean", "each seed")
    for cell, angles, radians in (setting for setting in settings if setting[0] in options.cells):
        recalls = []
        for seed in range(seeds):
            folder = options.runs / f"gap-{cell}-{units}-{angles[:2]}-{radians}-{seed}"
            run = Run(folder, functools.partial(build, cell, units, angles, radians), seed)
            run.train(3, BATCH, lambda index: ko.tasks.copying(steps * BATCH, delay, seed=index), validate)
            recalls.append(run.history[-1]["recall"])
        print_row(
            cell, angles, f"{radians:.0e}", f"{np.mean(recalls):.1%}", ", ".join(f"{recall:.1%}" for recall in recalls)
        )


if __name__ == "__main__":
    main()
