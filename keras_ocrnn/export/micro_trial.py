"""A script: runs a streaming file in TFLite Micro beside LiteRT, and prints the findings as JSON.

It has a process of its own because the runtime reports on stderr and aborts on some models.
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tflite_micro.python.tflite_micro import runtime


def _fits(content: bytes, arena: int) -> bool:
    try:
        runtime.Interpreter.from_bytes(content, arena_size=arena)
    except RuntimeError:
        return False
    return True


def main(path: str) -> None:
    content = Path(path).read_bytes()
    runtime.Interpreter.from_bytes(content, arena_size=2**26).invoke()
    arena = 2048
    while not _fits(content, arena):
        arena += arena // 512 * 16
    micro, lite = runtime.Interpreter.from_bytes(content, arena_size=arena), Interpreter(model_content=content)
    lite.allocate_tensors()
    rng = np.random.default_rng(0)
    for index, detail in enumerate(lite.get_input_details()):
        value = rng.uniform(0, 0.1, detail["shape"]).astype(detail["dtype"])
        micro.set_input(value, index)
        lite.set_tensor(detail["index"], value)
    micro.invoke()
    lite.invoke()
    pairs = [
        (micro.get_output(i), lite.get_tensor(detail["index"])) for i, detail in enumerate(lite.get_output_details())
    ]
    print(json.dumps({"arena": arena, "outputs": [[array.ravel().tolist() for array in pair] for pair in pairs]}))


if __name__ == "__main__":
    main(sys.argv[1])
