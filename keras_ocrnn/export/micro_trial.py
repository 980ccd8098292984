"""A script: runs a streaming file in TFLite Micro beside LiteRT, and prints the findings.

The first line has both runtimes' outputs as JSON. Each further line is a smaller arena that worked.
It has a process of its own because the runtime reports on stderr, and may abort when out of room.
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tflite_micro.python.tflite_micro import runtime


def main(path: str) -> None:
    content, arena = Path(path).read_bytes(), 2**26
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
    print(json.dumps([[array.ravel().tolist() for array in pair] for pair in pairs]))
    while True:  # Until the arena is too small, which ends the process one way or another.
        print(arena, flush=True)
        arena -= max(arena // 512, 1) * 16
        runtime.Interpreter.from_bytes(content, arena_size=arena).invoke()


if __name__ == "__main__":
    main(sys.argv[1])
