"""The stored activity model: a `RotationStack` on MotionSense's raw acceleration and rotation rate."""

from pathlib import Path

import keras
import numpy as np
import series
import series_best
import series_data
from ai_edge_litert.interpreter import Interpreter
from common import parser, print_header, print_row, record_output

import keras_ocrnn as ko

RECIPE = series_best.Recipe(epochs=20, shift=12, stretch=0.15, stack={"units": 44})


def window_logits(report, task):
    """From a whole-sequence file, or from a streaming one that runs through all recordings without a reset."""
    if "state_0" not in report.inputs:
        return Interpreter(model_path=str(report.path)).get_signature_runner()(input=task.scored.x)["output"]
    logits = ko.export.StreamingRunner(report.path).run(task.stream.x[None])[0]
    return logits[task.stream.window_ends]


def write_tflite_files(model, folder, task):
    """And prints each one's size and accuracy."""
    for name, streaming, quantize in ("model", False, None), ("step", True, None), ("step_int8", True, "int8"):
        report = ko.export.to_tflite(model, folder / f"{name}.tflite", streaming, quantize, task.train.x)
        accuracy = series.score(window_logits(report, task), task.scored.y)
        print_row(report.path.name, f"{report.size:,}", f"{accuracy:.1f}")


def publish(trained, folder, task):
    """Writes the model and its exports to a new folder, and scores each file."""
    folder.mkdir(parents=True)
    model = keras.Sequential([keras.Input(trained.input_shape[1:]), *trained.layers], name="activity")
    model.save(folder / "model.keras")
    ko.export.to_saved_model(model, folder / "serving", representative_data=task.train.x)
    write_tflite_files(model, folder, task)
    record_output(model, folder, np.random.default_rng(0).normal(0, 0.5, (4, 128, 6)).astype("float32"))


def main():
    options = parser(__doc__, cells=())
    options.add_argument("data", type=Path, help="the folder with motion_sense.npz")
    options.add_argument("--validate", action="store_true", help="score on held-out training data, not the test set")
    options.add_argument("--publish", type=Path, help="a new folder for the model and its exports")
    options = options.parse_args()
    task = series_data.raw_motion_sense(options.data, options.validate)
    task = series_data.Task(*(part._replace(x=part.x.astype("float32")) for part in task))

    keras.utils.set_random_seed(0)
    recipe = RECIPE._replace(epochs=1) if options.quick else RECIPE
    model = series_best.train([ko.RotationStack(**recipe.stack)], task.train, recipe, seed=0)
    print_header("MotionSense", "bytes", "accuracy, %")
    print_row("most frequent class", "", f"{series.trivial_scores(task)['most frequent class']:.1f}")
    print_row("Keras", "", f"{series.score(model.predict(task.scored.x, 128, verbose=0), task.scored.y):.1f}")
    if options.publish:
        publish(model, options.publish, task)


if __name__ == "__main__":
    main()
