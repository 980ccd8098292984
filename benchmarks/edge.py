"""Times one sequence of 784 steps in LiteRT, on one thread, beside Keras's own RNNs."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from common import print_header, print_machine, print_row, race

import keras_ocrnn as ko

X = np.random.default_rng(0).random((1, 784, 1), np.float32)
PEERS = ["SimpleRNN", "GRU", "LSTM"]


def runner(content, **inputs):
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.get_signature_runner()(**inputs)

    def run(steps, tick):
        for _ in range(steps):
            tick()
            interpreter.invoke()

    return run


def exported(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        return ko.export.to_tflite(model, Path(folder, "model.tflite"), **options).path.read_bytes()


def converted(model):
    """TensorFlow's converter alone, which gives builtin operators only for a fixed batch and length."""
    with keras.StatelessScope([(v, v.numpy()) for v in model.variables]):
        function = tf.function(lambda input: model(input)).get_concrete_function(tf.TensorSpec(X.shape))
    return tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()


def measure(units):
    def build(layer):
        return keras.Sequential([keras.Input((None, 1)), layer, keras.layers.Dense(10)])

    ours = build(ko.OrRNN(units, bias_initializer=keras.initializers.RandomUniform(-0.01, 0)))
    rotations = build(ko.RotationRNN(units, bias_initializer="ones"))
    runners = {"OrRNN": runner(exported(ours), input=X), "RotationRNN": runner(exported(rotations), input=X)}
    for name in PEERS:
        model = build(getattr(keras.layers, name)(units))
        runners[name, "converter"] = runner(converted(model), input=X)
        runners[name, "our loop"] = runner(exported(model, tolerance=np.inf), input=X)
    for quantize in "dynamic", "int8":
        runners[quantize] = runner(exported(ours, quantize=quantize, representative_data=X), input=X)
    runners["step"] = runner(exported(ours, streaming=True), input=X[:, 0], state_0=np.zeros((1, units), np.float32))
    return race(runners, rounds=5, budget=0.05)


def main():
    rows = {units: measure(units) for units in (32, 128, 384)}
    print_machine("tensorflow", "ai-edge-litert")
    print_header("units", "RotationRNN, ms", "OrRNN, ms", "dynamic, ms", "int8, ms", "one streaming step, µs")
    for units, row in rows.items():
        print_row(units, row["RotationRNN"], row["OrRNN"], row["dynamic"], row["int8"], row["step"] * 1e3)
    for route in "converter", "our loop":
        print_header(f"units; peers through {route}", *(f"{name}, ms (times OrRNN's)" for name in PEERS))
        for units, row in rows.items():
            print_row(units, *(f"{row[name, route]:.3g} ({row[name, route] / row['OrRNN']:.2f})" for name in PEERS))


if __name__ == "__main__":
    main()
