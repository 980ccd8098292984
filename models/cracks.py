"""Crack detection on the METU concrete patches: our detector, the thesis's two models, and a rule."""

import tempfile
from pathlib import Path

import defects
import keras
import numpy as np
import tensorflow as tf
from common import parser, print_header, print_row, record_output, remembered
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score

import keras_ocrnn as ko
import spektral_ext as se
from keras_ocrnn.applications import cracks


def in_batches(function, images):
    return np.concatenate([function(images[i : i + 32]) for i in range(0, len(images), 32)])


def graphs(images):
    return se.pad_graphs([se.superpixel_graph(image) for image in images], 256)


def darkest_superpixel(images):
    means = [se.superpixel_graph(image).x[:, :3].mean(1) for image in images]
    return np.array([1 - m.min() / np.median(m) for m in means])


def thesis_vgae(images, epochs):
    """Raw statistics in, the root mean square error out."""
    vgae = se.VGAE(channels=64, latent_dim=32, kl_weight=1e-4)
    vgae.fit(graphs(images), epochs=epochs, verbose=0)
    return vgae.count_params(), lambda images: vgae.score(graphs(images))


class Sample(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, x, training=False):
        mean, log_variance = keras.ops.split(x, 2, -1)
        self.add_loss(keras.ops.mean(keras.ops.sum(keras.ops.exp(log_variance) + mean**2 - 1 - log_variance, -1)) / 2e4)
        noise = keras.random.normal(keras.ops.shape(mean), seed=self.seeds) if training else 0
        return mean + keras.ops.exp(log_variance / 2) * noise


def convolutional_vae(images, epochs, latent):
    """The thesis gives only its size. This one has that size, and reads the patches at 64 x 64."""

    def small(images):
        return tf.image.resize(np.array(images), (64, 64), "area") / 255

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((64, 64, 3)),
            *(layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (16, 32, 64)),
            layers.Flatten(),
            layers.Dense(2 * latent),
            Sample(),
            layers.Dense(4096, "relu"),
            layers.Reshape((8, 8, 64)),
            *(layers.Conv2DTranspose(width, 3, 2, "same", activation="relu") for width in (32, 16)),
            layers.Conv2DTranspose(3, 3, 2, "same", activation="sigmoid"),
        ]
    )
    model.compile("adam", "mse")
    x = in_batches(small, images)
    model.fit(x, x, epochs=epochs, verbose=0)
    return model.count_params(), lambda images: np.sqrt(np.mean((model(small(images)) - small(images)) ** 2, (1, 2, 3)))


def without_autoencoder(detector, images):
    """The detector's own steps, on the features in place of the autoencoder's errors."""
    model = keras.models.clone_model(detector.model)
    model.set_weights(detector.model.get_weights())
    scorer = model.get_layer("scorer")
    features = in_batches(lambda some: scorer.features(*graphs(some)), images[:1024]).reshape(-1, 15)
    scorer.whiten(features[features.any(1)])

    def score(images):
        x, a = graphs(images)
        return scorer.rate(scorer.features(x, a), a)[0]

    return score


def score_arrays(detector, images):
    with tempfile.TemporaryDirectory() as folder:
        for number, image in enumerate(images):
            Image.fromarray(image).save(Path(folder, f"{number:05}.bmp"))
        return np.array([finding.score for finding in detector.score(folder)])


def publish(detector, folder, images):
    detector.save(folder)
    (folder / "__init__.py").write_text('"""The default crack detector, which is installed with the package."""\n')
    x, a = graphs(images[:16])
    ko.export.to_tflite(detector.model, folder / "model.tflite", representative_data={"x": x, "a": a})
    x, a = graphs([np.random.default_rng(0).integers(150, 170, (227, 227, 3), "uint8")])
    record_output(detector.model, folder, {"x": x, "a": a})


def main():
    options = parser(__doc__, cells=None)
    options.add_argument("data", type=Path, help="a folder with train/, test/Negative/ and test/Positive/")
    options.add_argument("--publish", type=Path, help="a new folder for the detector and its TFLite file")
    options = options.parse_args()
    folder = options.runs / ("cracks-quick" if options.quick else "cracks")
    train, good, cracked = (
        [cracks.read_image(file) for file in sorted((options.data / name).glob("*.jpg"))]
        for name in ("train", "test/Negative", "test/Positive")
    )
    if not (folder / "detector").exists():
        cracks.train(options.data / "train", steps=2 if options.quick else 1000).save(folder / "detector")
    detector, epochs = cracks.Detector.load(folder / "detector"), 1 if options.quick else 10

    def ours(images):
        return score_arrays(detector, images)

    def measure(make, quantile):
        keras.utils.set_random_seed(0)
        size, score = make()
        scores = ours(good + cracked) if score is ours else in_batches(score, good + cracked)
        flagged = scores > (np.quantile(in_batches(score, train), quantile) if quantile else 1)
        truth = np.repeat([0, 1], [len(good), len(cracked)])
        return size, roc_auc_score(truth, scores), f1_score(truth, flagged), flagged[: len(good)].mean()

    print_header("model, threshold", "parameters", "AUC", "F1", "false alarms")
    for name, make, quantile in [
        ("our detector, its own", lambda: (detector.model.count_params(), ours), None),
        ("the same without the VGAE, 99% of training", lambda: (255, without_autoencoder(detector, train)), 0.99),
        ("darkest superpixel, 99% of training", lambda: (0, darkest_superpixel), 0.99),
        ("thesis's VGAE score, median of training", lambda: thesis_vgae(train, epochs), 0.5),
        (
            "convolutional VAE, median of training",
            lambda: convolutional_vae(train, epochs, 4 if options.quick else 386),
            0.5,
        ),
    ]:
        size, *scores = remembered(folder / f"{name.split(',')[0]}.json", lambda m=make, q=quantile: measure(m, q))
        print_row(name, f"{size:,}", f"{scores[0]:.4f}", f"{scores[1]:.3f}", f"{scores[2]:.1%}")

    print()
    print_header("good test patches with", "flagged by our detector", "by the darkest superpixel")
    limit, rng, some = np.quantile(darkest_superpixel(train), 0.99), np.random.default_rng(0), good[::4]
    changes = {f"a synthetic {k} defect": lambda image, k=k: defects.paint(image, k, rng) for k in defects.KINDS}
    changes |= {
        f"exposure x {g}": lambda image, g=g: np.minimum(image * g, 255).round().astype("u1") for g in (0.7, 1.3)
    }
    for name, change in changes.items():
        changed = [change(image) for image in some]
        print_row(name, f"{np.mean(ours(changed) > 1):.1%}", f"{np.mean(darkest_superpixel(changed) > limit):.1%}")

    # A photograph of 18 x 13 tiles is flagged if its worst tile is.
    draws = rng.choice(ours(good), (2000, 18 * 13)).max(1) * detector.threshold
    share = np.mean(draws > detector.threshold_for(13 * 227, 18 * 227))
    caught = np.mean(ours(cracked) * detector.threshold > detector.threshold_for(13 * 227, 18 * 227))
    print(f"\nAt 12 megapixels it flags {share:.1%} of good mosaics, and {caught:.1%} of cracked tiles.")
    if options.publish:
        publish(detector, options.publish, train)


if __name__ == "__main__":
    main()
