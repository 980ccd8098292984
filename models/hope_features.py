"""Features learned from 6 x 6 MNIST patches without labels, under a linear SVM and under a HOPE network."""

import functools
import math
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from common import parser, print_header, print_row, remembered
from hope_common import error, mnist, network, train
from sklearn.utils.extmath import randomized_svd

import keras_ocrnn as ko

ACTIVE, PASSES = 0.15, 5


def hope(patches, components, passes, active):
    model = ko.HOPE(components, 20, active=active)
    model.fit(patches, epochs=passes, verbose=0)
    return model.to_hope_dense()


# With the slides' errors for 400 and 1,200 components.
ENCODERS = {
    "k-means": (ko.hope.baselines.kmeans, 1.41, 1.16),
    "spherical k-means": (ko.hope.baselines.spherical_kmeans, 1.09, 0.86),
    "movMF": (ko.hope.baselines.movmf, 0.89, 0.81),
    "PCA-movMF": (functools.partial(ko.hope.baselines.movmf, projection_dim=20), 0.87, 0.73),
    "HOPE-movMF": (hope, 0.76, 0.64),
}


def extract(encoder, *image_sets):
    """Square roots of the features, standardised by the first set's statistics."""
    encode = tf.function(keras.Sequential([keras.Input((28, 28)), ko.PatchFeatures(encoder)]), jit_compile=True)
    sets = [np.concatenate([np.sqrt(encode(x[i : i + 4])) for i in range(0, len(x), 4)]) for x in image_sets]
    sample = sets[0][:10_000]
    mean, scale = sample.mean(0), np.sqrt(sample.var(0) + 0.1 * sample.var(0).mean())
    return [(x - mean) / scale for x in sets]


def half_whitened(sets):
    """The strongest directions damped, which helps with many labels and hurts with few."""
    sample = sets[0][:10_000]
    _, values, axes = randomized_svd(sample / len(sample) ** 0.5, 400, n_iter=2, random_state=0)
    return [x - (x @ axes.T * (1 - (values**2 + 1) ** -0.25)) @ axes for x in sets]


def linear_svm(x, y, epochs):
    """One against the rest, with the squared hinge loss."""
    start = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant(-2)}
    model = keras.Sequential([keras.layers.Dense(10, kernel_regularizer=keras.regularizers.L2(1e-4), **start)])
    rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * math.ceil(len(x) / 256))
    model.compile(keras.optimizers.Adam(rate), "squared_hinge", steps_per_execution=32)
    model.fit(x, 2 * keras.utils.to_categorical(y, 10) - 1, 256, epochs, verbose=0)
    return model


def main():
    options = parser(__doc__, cells=None)
    options.add_argument("data", type=Path, help="mnist.npz, as Keras publishes it")
    options.add_argument("--validate", action="store_true", help="score on held-out training images")
    options = options.parse_args()
    (images, y), (test_images, test_y) = mnist(options)
    sizes, count, passes = ([5], 500, 1) if options.quick else ([400, 1200], 400_000, PASSES)
    folder = options.runs / f"features-{'quick' if options.quick else 'validation' if options.validate else 'test'}"
    patches = ko.hope.sample_patches(images, count, seed=0)

    @functools.lru_cache(1)
    def features(name, size):
        keras.utils.set_random_seed(0)
        return extract(ENCODERS[name][0](patches, size, passes, ACTIVE), images, test_images)

    def with_svm(name, size):
        x, test_x = half_whitened(features(name, size))
        return error(linear_svm(x, y, 3 * passes), test_x, test_y)

    def with_network(labels, seed):
        sets = features("HOPE-movMF", sizes[-1])
        x, test_x = half_whitened(sets) if labels > 1000 else sets
        x, test_x = (part * np.float32(40 / part.shape[1] ** 0.5) for part in (x, test_x))  # One length for any K.
        keras.utils.set_random_seed(seed)
        known = np.random.default_rng(seed).permutation(len(x))[:labels]
        model = network(f"{x.shape[1]}-[{min(200, x.shape[1])}-1000]-10", (0.3, 0.2))
        epochs, batch = (1, 50) if options.quick else (100, 50) if labels <= 1000 else (25, 256)
        return error(train(model, x[known], y[known], epochs, batch, 0.05, 0.1), test_x, test_y)

    print_header("linear SVM on", *(f"K = {size}: error, % (slides)" for size in sizes))
    for name, (_, *slides) in ENCODERS.items():
        errors = [remembered(folder / f"{name}-{k}.json", functools.partial(with_svm, name, k)) for k in sizes]
        print_row(name, *(f"{ours:.2f} ({theirs})" for ours, theirs in zip(errors, slides, strict=False)))
    print()
    print_header("HOPE network, labels", "slides", "error, %", "seeds")
    for labels, slides in (1000, 2.46), (len(y), 0.40):
        errors = [
            remembered(folder / f"network-{labels}-{seed}.json", functools.partial(with_network, labels, seed))
            for seed in range(1 if options.quick else 3)
        ]
        print_row(labels, slides, f"{np.mean(errors):.2f}", ", ".join(f"{e:.2f}" for e in errors))


if __name__ == "__main__":
    main()
