"""The layers' cases for wide.py."""

import functools
import warnings

import keras
import librosa
import numpy as np
import scipy.signal
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from common import best_of, command, fit, ocrnn, predict, race, repeat
from keras.layers import Conv2D, Dense, SimpleRNN
from sklearn.mixture import GaussianMixture

import keras_ocrnn as ko

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.standard_normal(shape, "float32")


def compiled(shape, *layers, jit="auto"):
    model = keras.Sequential([keras.Input(shape), *layers])
    model.compile("adam", "mse", jit_compile=jit)
    return model


def against(peer, runners, **options):
    """The best time of the runners whose key begins with "ours", the peer's name, and the best of the others."""
    times = race(runners, **options)
    sides = [min(ms for key, ms in times.items() if (key[0] == "ours") == side) for side in (True, False)]
    return sides[0], peer, sides[1]


def calling(**functions):
    return {(name,): functools.partial(repeat, function) for name, function in functions.items()}


def start(data):
    yield "import", "", command("-c", "import keras_ocrnn"), "Keras alone", command("-c", "import keras")[0]
    yield "`ocrnn --help`", "", ocrnn("--help"), "Python alone", command("-c", "")[0]
    yield "`ocrnn demo`", "", ocrnn("demo", "--out", "demo.tflite")


def rnn(data):
    for batch, length, units in (8, 40, 24), (48, 300, 144), (96, 1500, 144):
        size, x, y = f"{batch} x {length}, {units} units", noise(batch, length, 6), noise(batch, 1)
        models = {("ours",): compiled((None, 6), ko.OrRNN(units), Dense(1))}
        models |= {("peer", jit): compiled((length, 6), SimpleRNN(units), Dense(1), jit=jit) for jit in (False, True)}
        ours, peer, _ = models.values()
        first = [best_of(functools.partial(model.fit, x, y, batch, verbose=0), 1) for model in (ours, peer)]
        yield "first `fit` step", size, first[0], "SimpleRNN", first[1]
        yield "`fit` step", size, *against("SimpleRNN", {k: functools.partial(fit, m, x, y) for k, m in models.items()})
        yield "`predict`", size, *against("SimpleRNN", {k: functools.partial(predict, m, x) for k, m in models.items()})
        yield (
            "direct call",
            size,
            *against("SimpleRNN", calling(ours=functools.partial(ours, x), peer=functools.partial(peer, x)), rounds=1),
        )


def length(data):
    model = compiled((None, 6), ko.OrRNN(64), Dense(1))
    for steps in 1000, 10_000, 100_000:
        runner = functools.partial(fit, model, noise(8, steps, 6) / steps, noise(8, 1))
        yield "`fit` step", f"8 x {steps:,}, 64 units", race({"ours": runner})["ours"]


def rate(data):
    """Beside the time that the step's three products would take at the rate of one large one."""
    a = noise(3072, 3072)
    per_flop = (
        min(best_of(f, 5) for f in (lambda: a @ a, functools.partial(tf.matmul, *[tf.constant(a)] * 2))) / 2 / 3072**3
    )
    for units in 128, 256, 512:
        layer = ko.OrRNN(units)
        runner = functools.partial(fit, compiled((None, 6), layer, Dense(1)), noise(96, 700, 6), noise(96, 1))
        fed_back = layer.cell.prepare().matrix.shape[0]
        limit = 6 * 96 * 700 * units * (fed_back + 6) * per_flop
        yield (
            "`fit` step",
            f"96 x 700, {units} units",
            race({"ours": runner}, 5)["ours"],
            f"{1e-6 / per_flop:.0f} GFLOP/s",
            limit,
        )


def export(data):
    for units in 24, 144, 456:
        size, x = f"{units} units", noise(32, 100, 6)
        ours, peer = (compiled((100, 6), kind(units), Dense(3)) for kind in (ko.OrRNN, SimpleRNN))
        peer(x), ours.save("m.keras")
        stock = best_of(functools.partial(peer.export, "stock", verbose=False), 1)
        yield (
            "`to_saved_model`",
            size,
            best_of(functools.partial(ko.export.to_saved_model, ours, "s"), 1),
            "`model.export`",
            stock,
        )
        for name, options in ("`to_tflite`", ()), ("streaming int8", (True, "int8", x)):
            yield (
                name,
                size,
                best_of(functools.partial(ko.export.to_tflite, ours, "m.tflite", *options, overwrite=True), 1),
            )
        yield (
            "`to_c`, int8",
            size,
            best_of(functools.partial(ko.export.to_c, ours, "m.c", "int8", x, overwrite=True), 1),
        )
        yield "`ocrnn export`", size, ocrnn("export", "m.keras", "m.tflite", "--overwrite")
        yield "`ocrnn inspect`", size, ocrnn("inspect", "m.keras")


def hope(data):
    for width, rank, units in (100, 30, 300), (784, 200, 1000), (4800, 400, 3000):
        size, x, y, runners = f"{width}-[{rank}-{units}]", noise(256, width), noise(256, 10), {}
        for jit in False, True:
            ours = compiled((width,), ko.HOPEDense(units, rank), Dense(10), jit=jit)
            peer = compiled((width,), Dense(rank, use_bias=False), Dense(units, "relu"), Dense(10), jit=jit)
            runners |= {(name, jit): functools.partial(fit, m, x, y) for name, m in (("ours", ours), ("peer", peer))}
        yield "`HOPEDense`, `fit` step", size, *against("two `Dense`", runners, rounds=10)
        calls = {}
        for name, model in ("ours", ours), ("peer", compiled((width,), ours.layers[0].to_dense(), ours.layers[1])):
            interpreter = Interpreter(
                model_path=str(ko.export.to_tflite(model, f"{name}{width}.tflite").path), num_threads=1
            )
            interpreter.allocate_tensors()
            calls[name] = interpreter.invoke
        yield "`HOPEDense`, LiteRT", size, *against("merged `Dense`", calling(**calls), budget=0.02)
    x, y = noise(32, 32, 32, 16), noise(32, 28, 28, 128)
    stacks = {"ours": [ko.HOPEConv2D(128, 5, 32)], "peer": [Conv2D(32, 5, use_bias=False), Dense(128, "relu")]}
    runners = {(name,): functools.partial(fit, compiled(x.shape[1:], *stack), x, y) for name, stack in stacks.items()}
    yield "`HOPEConv2D`, `fit` step", "5 x 5 x 16-[32-128]", *against("`Conv2D`, `Dense`", runners)


def generative(data):
    warnings.filterwarnings("ignore", module="sklearn")
    images = np.load(data / "mnist.npz")["x_train"] / np.float32(255)
    for count in 4000, 40_000, 400_000:
        x, model = ko.hope.sample_patches(images, count, seed=0), ko.HOPE(400, 20)
        peer = GaussianMixture(
            400, covariance_type="diag", max_iter=5, tol=0, init_params="random_from_data", reg_covar=1e-4
        )
        ours = best_of(functools.partial(model.fit, x, epochs=5, verbose=0), 1)
        yield (
            "`HOPE.fit`, 5 passes, K = 400",
            f"{count:,} patches",
            ours,
            "`GaussianMixture`",
            best_of(functools.partial(peer.fit, x), 1),
        )
    features = keras.Sequential([keras.Input((28, 28)), ko.PatchFeatures(model)])
    for count in 600, 6000, 60_000:
        yield (
            "`PatchFeatures`, `predict`",
            f"{count:,} images",
            best_of(functools.partial(features.predict, images[:count], verbose=0), 1),
        )


def mfcc(data):
    def peer(x):
        x = scipy.signal.lfilter(
            np.float32([1, -0.97]), np.float32([1]), librosa.util.normalize(x - x.mean(1)[:, None], axis=1)
        )
        return librosa.feature.mfcc(y=x, sr=16000, n_fft=512, hop_length=256, n_mels=40, window="hamming", htk=True)

    for batch, seconds in (4, 1), (32, 2), (64, 10):
        x, model = noise(batch, 16000 * seconds), keras.Sequential([keras.Input((None,)), ko.MFCC(16000)])
        for name, call in ("`predict_on_batch`", model.predict_on_batch), ("direct call", model):
            runners = calling(ours=functools.partial(call, x), peer=functools.partial(peer, x))
            yield name, f"{batch} x {seconds} s", *against("librosa", runners)


CASES = start, rnn, length, rate, export, hope, generative, mfcc
