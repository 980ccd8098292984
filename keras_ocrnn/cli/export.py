"""Export a .keras model to TFLite, to C, to a TFLite Micro header or for TF Serving, and check the result."""

import argparse
import tempfile
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("model", type=Path, help="a .keras file, or an application's model folder")
    parser.add_argument(
        "out",
        type=Path,
        help="a .tflite file; a .c file or a TFLite Micro .h header, which always stream; or else a TF Serving folder",
    )
    parser.add_argument("--streaming", action="store_true", help="export one hop of time steps with explicit state")
    parser.add_argument(
        "--window",
        type=int,
        help="the steps that a mean, a maximum or Flatten covers in a stream (default: the length)",
    )
    parser.add_argument("--steps-per-call", type=int, help="of a stream: a multiple of the hop (default: the hop)")
    parser.add_argument("--quantize", choices=("float16", "dynamic", "int8"), help="int8 needs --data")
    parser.add_argument("--integer-io", action="store_true", help="with int8: 16-bit integer inputs and outputs")
    parser.add_argument(
        "--data", type=Path, help="real input: a .npy file, or a .npz file with an array per input name"
    )
    parser.add_argument("--tolerance", type=float, help="the largest accepted error (default: 1e-4; quantised, 0.1)")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")


def run(options: argparse.Namespace) -> None:
    from keras_ocrnn import export
    from keras_ocrnn.applications.store import read_network
    from keras_ocrnn.files import read_arrays, unwinding_on_sigterm

    kind = options.out.suffix.lower()
    if options.quantize and kind not in (".tflite", ".c", ".h"):
        raise ValueError(f"--quantize needs an output that ends in .tflite, .c or .h. Received: {options.out}")
    if options.quantize == "int8" and not options.data:
        raise ValueError("--quantize int8 needs --data, real input on which to measure ranges.")
    if options.integer_io and options.quantize != "int8":
        raise ValueError("--integer-io needs --quantize int8.")
    if options.steps_per_call and kind == ".c":
        raise ValueError("--steps-per-call is not for C, whose step always takes one hop.")
    if (options.window or options.steps_per_call) and not (options.streaming or kind in (".c", ".h")):
        raise ValueError("--window and --steps-per-call need --streaming.")
    model = read_network(options.model)
    shared = {"tolerance": options.tolerance, "window": options.window}
    shared["representative_data"] = options.data and read_arrays(options.data)
    mode = {"quantize": options.quantize, "integer_io": options.integer_io}
    if kind == ".c":
        print(export.to_c(model, options.out, overwrite=options.overwrite, **mode, **shared))
        return
    shared["steps_per_call"] = options.steps_per_call
    if kind == ".tflite":
        print(export.to_tflite(model, options.out, options.streaming, overwrite=options.overwrite, **mode, **shared))
    elif kind == ".h":
        with unwinding_on_sigterm(), tempfile.TemporaryDirectory() as folder:
            step = export.to_tflite(model, Path(folder, "step.tflite"), True, **mode, **shared)
            print(export.to_c_header(step.path, options.out, overwrite=options.overwrite))
        print(f"  over whole sequences, the error from Keras is {step.error:.1e} of the largest output")
    else:
        print(export.to_saved_model(model, options.out, options.streaming, **shared))
