"""Integer files where devices run them: with CMSIS-NN, on Arm's NPUs, and in tflite-runtime 2.14.

CMSIS-NN's rules are those of TFLite Micro's kernels for it.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from helpers import assert_close, stirred
from keras import layers
from zoo import SMALL, STREAMING, assert_stream_is_close, floats, rnn, sequential, waves

import keras_ocrnn as ko
from keras_ocrnn.export import ExportError, StreamingRunner

ROOT = Path(__file__).parents[2]
VELA, OLD_PYTHON = Path(sys.executable).with_name("vela"), ROOT / ".venv/old-runtime/bin/python"
# Micro has had a 16-bit kernel for each of these for years, and so has the Ethos-U55.
SAFE_OPS = """ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LOGISTIC MAXIMUM
    MAX_POOL_2D MINIMUM MUL PAD QUANTIZE RELU RESHAPE SOFTMAX SPLIT STRIDED_SLICE SUB TANH"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture(scope="module", params=SMALL)
def exported(request, tmp_path_factory):
    """A model, other input than its calibration's, and the report of its file with integer inputs and outputs."""
    keras.utils.set_random_seed(0)
    model, inputs = SMALL[request.param][0](), SMALL[request.param][1]
    file = tmp_path_factory.mktemp("integers") / "model.tflite"
    return model, inputs(3, 30), ko.export.to_tflite(model, file, True, "int8", inputs(16, 30), integer_io=True)


def operators(path):
    """The name and the version of each, and its input and output tensors."""
    model = flatbuffer_utils.read_model(str(path))
    (graph,) = model.subgraphs
    for op in graph.operators:
        inputs, outputs = ([graph.tensors[i] for i in side if i >= 0] for side in (op.inputs, op.outputs))
        version = model.operatorCodes[op.opcodeIndex].version
        yield flatbuffer_utils.opcode_to_name(model, op.opcodeIndex), version, inputs, outputs


def type_of(tensor):
    return flatbuffer_utils.type_to_name(tensor.type)


def test_the_file_keeps_to_the_rules_of_cmsis_nn(exported):
    report = exported[2]
    assert (set(report.ops) - set(SAFE_OPS.split()), report.in_float) == (set(), ())
    for name, version, inputs, outputs in operators(report.path):
        assert {type_of(tensor) for tensor in outputs} == {"INT16"}
        quantized = [t.quantization for t in (*inputs, *outputs) if type_of(t) != "INT32"]
        assert not any(np.any(found.zeroPoint) for found in quantized)
        if name in ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"):
            assert [type_of(tensor) for tensor in inputs] == ["INT16", "INT8", "INT64"][: len(inputs)]
        if name == "FULLY_CONNECTED":
            assert (version, {len(found.scale) for found in quantized}) == (7, {1})
        if name in ("ADD", "SUB"):
            assert 2 * max(found.scale[0] for found in quantized[:2]) < 2**15 * quantized[2].scale[0]


def test_integer_states_are_handed_back_as_they_are(exported):
    model, x, report = exported
    signature = Interpreter(model_path=str(report.path)).get_signature_runner()
    details = signature.get_input_details() | signature.get_output_details()
    assert {name: (detail["dtype"], detail["quantization"]) for name, detail in details.items()} == {
        name: (np.int16, (scale, 0)) for name, scale in report.scales.items()
    }
    assert all(report.scales[name] == report.scales[f"next_{name}"] for name in list(report.inputs)[1:])
    assert_stream_is_close(StreamingRunner(report.path).run(x), model(x), 0.05, report.delay)


def placed_by_vela(path):
    command = [VELA, path, "--accelerator-config", "ethos-u55-128", "--output-dir", path.parent]
    counts = re.findall(r"(\w+) operators = (\d+)", subprocess.check_output(command, text=True))
    return {processor: int(count) for processor, count in counts}


def test_vela_places_every_operator_on_the_npu(exported):
    counts = placed_by_vela(exported[2].path)
    assert counts["CPU"] == 0 < counts["NPU"]


def test_vela_takes_the_network_behind_a_float_front_end_and_its_mask(file):
    model = sequential(ko.MFCC(8000, 8, 128, 64, 12, causal=True), ko.RotationStack(8), shape=(1000,))
    report = ko.export.to_tflite(model, file, True, "int8", waves(8, 0)[:, :1000], integer_io=True)
    assert (report.lead, "LOG" in report.in_float) == (24, True)
    assert placed_by_vela(file)["NPU"] > 40


def test_micro_agrees_on_integers(exported, tmp_path):
    pytest.importorskip("tflite_micro")
    assert ko.export.to_c_header(exported[2].path, tmp_path / "model.h").error < 0.01
    scale = re.search(r"#define MODEL_INPUT_SCALE (\S+)f", (tmp_path / "model.h").read_text())[1]
    assert np.float32(scale) == exported[2].scales["input"]


@pytest.mark.parametrize("name", ["every role", "lossless", "causal convolution", "rotations"])
def test_with_float_edges_nothing_between_them_is_float(name, file):
    ko.export.to_tflite(STREAMING[name][0](), file, True, "int8", floats(16, 20))
    for op_name, _, inputs, outputs in operators(file):
        assert op_name in ("QUANTIZE", "DEQUANTIZE") or "FLOAT32" not in map(type_of, inputs + outputs)
    assert "QUANTIZE" in [op[0] for op in operators(file) if type_of(op[2][0]) == "FLOAT32"]


def test_the_report_names_what_stays_in_float(file):
    model = sequential(layers.Dense(4, "gelu"), rnn())
    assert ko.export.to_tflite(model, file, True, "int8", floats(8, 9), integer_io=True).in_float == ("GELU",)
    assert ko.export.to_c(model, file.with_suffix(".c"), "int8", floats(8, 9), integer_io=True).in_float


def test_an_integer_mean_is_right_from_its_first_step(file, rng):
    model = sequential(layers.Dense(2), layers.GlobalAveragePooling1D(), shape=(20, 3))
    x = (1 + rng.normal(size=(16, 20, 3))).astype("float32")
    # The window is longer than any stream that the data's length alone would ask for.
    ko.export.to_tflite(model, file, True, "int8", x, window=500, integer_io=True)
    stream = np.tile(x.reshape(1, -1, 3), (1, 2, 1))
    steps = np.asarray(model.layers[0](stream))[0]
    expected = [steps[max(t - 499, 0) : t + 1].mean(0) for t in range(len(steps))]
    assert_close(StreamingRunner(file).run(stream)[0], np.array(expected), 0.04)
    with pytest.raises(ExportError, match="counts up to 16,000"):
        ko.export.to_tflite(model, file, True, "int8", x, window=20_000, overwrite=True)


def test_a_warm_up_in_integers_gates_each_step_of_a_call(file):
    stack = layers.Conv1D(4, 3, bias_initializer="ones"), layers.Conv1D(4, 2, padding="causal")
    model, x = sequential(*stack), floats(8, 20)
    ko.export.to_tflite(model, file, True, "int8", x, steps_per_call=2, integer_io=True)
    assert_close(StreamingRunner(file).run(x), model(x), 0.02)


def test_a_quiet_row_keeps_its_precision_under_one_scale(file):
    model, x = sequential(layers.Dense(8, use_bias=False), layers.Activation("tanh"), rnn()), floats(16, 20)
    model.layers[0].kernel.assign(model.layers[0].kernel * np.array([1] + [0.02] * 7))
    model.layers[2].cell.kernel.assign(model.layers[2].cell.kernel * np.array([[0]] + [[50]] * 7))
    assert ko.export.to_tflite(model, file, True, "int8", x).error < 0.02


_IN_THE_OLD_RUNTIME = """
import sys, numpy as np, ocrnn_runner
assert ocrnn_runner.Interpreter.__module__.startswith("tflite_runtime")
x = np.load("x.npy")
for name in sys.argv[1:]:
    if name.startswith("step"):
        np.save(name, ocrnn_runner.StreamingRunner(name).run(x)[:, -1])
    else:
        np.save(name, ocrnn_runner.Interpreter(name).get_signature_runner()(input=x)["output"])
"""


@pytest.mark.skipif(not OLD_PYTHON.exists(), reason="Needs `make .venv/old-runtime`.")
def test_every_mode_and_the_runner_work_in_tflite_runtime_2_14(tmp_path, rng):
    stack = [layers.Embedding(70, 16), layers.Conv1D(32, 3), ko.OrRNN(48, return_sequences=True), ko.RotationStack(8)]
    model = stirred(sequential(*stack, layers.Dense(3), shape=(20,), dtype="int32"), 0.01)
    x, names = rng.integers(70, size=(8, 20), dtype="int32"), []
    modes = [{"quantize": mode} for mode in (None, "float16", "dynamic", "int8")]
    for stem, options in [*(("whole", mode) for mode in modes), *(("step", mode) for mode in modes)]:
        options = options | {"integer_io": (stem, options["quantize"]) == ("step", "int8")}
        names.append(f"{stem}{len(names)}.tflite")
        ko.export.to_tflite(model, tmp_path / names[-1], stem == "step", representative_data=x, **options)
    np.save(tmp_path / "x.npy", x)
    shutil.copy(importlib.util.find_spec("ocrnn_runner").origin, tmp_path)
    subprocess.run([OLD_PYTHON, "-c", _IN_THE_OLD_RUNTIME, *names], cwd=tmp_path, check=True)
    for name in names:
        assert_close(np.load(tmp_path / f"{name}.npy"), model(x), 0.05)
