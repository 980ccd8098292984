"""Keras's GRU and LSTM as TFLite Micro runs them best: one step in 8 bits throughout, by TensorFlow's own converter."""

import keras
import numpy as np
import tensorflow as tf


def _in_eight_bits(function, examples):
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: examples
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    # One scale per matrix is the faster and smaller form, and the converter has no public switch for it.
    converter._experimental_disable_per_channel_quantization_for_dense_layers = True
    return converter.convert()


def _constants(model):
    return keras.StatelessScope([(v, v.numpy()) for v in model.variables])


def gru(model, x):
    """Of a GRU and a Dense head. TFLite has no fused GRU, so this is its cell, with the state passed in and out."""
    layer, head = model.layers

    def step(input, state_0):
        output, _ = layer.cell(input, [state_0])
        return {"output": head(output), "next_state_0": output}

    examples, state = [], np.zeros((1, layer.units), "float32")
    for reading in x[0]:
        examples.append({"input": reading[None], "state_0": state})
        state = step(**examples[-1])["next_state_0"].numpy()
    with _constants(model):
        specs = {name: tf.TensorSpec(value.shape, name=name) for name, value in examples[0].items()}
        return _in_eight_bits(tf.function(step).get_concrete_function(**specs), examples)


def fused_lstm(model, x):
    """Of an LSTM and a Dense head. The converter fuses a function with these attributes, which Keras 3 omits."""
    layer, head = model.layers

    @tf.function(experimental_attributes={"api_implements": "lstm_peer", "time_major": False, "go_backwards": False})
    def lstm(inputs, h, c, kernel, recurrent_kernel, bias):
        entry, keep, new, leave = tf.split(inputs[:, 0] @ kernel + h @ recurrent_kernel + bias, 4, 1)
        c = tf.sigmoid(keep) * c + tf.sigmoid(entry) * tf.tanh(new)
        h = tf.sigmoid(leave) * tf.tanh(c)
        return h, h[:, None], h, c, tf.constant(0.0)

    def step(input):
        zeros = tf.zeros((1, layer.units))
        return {"output": head(lstm(input, zeros, zeros, *map(tf.constant, weights))[1])}

    weights = layer.get_weights()
    with _constants(model):
        function = tf.function(step).get_concrete_function(tf.TensorSpec((1, 1, x.shape[2]), name="input"))
        return _in_eight_bits(function, [{"input": reading[None, None]} for reading in x[0]])
