"""A script: runs a streaming file in TFLite Micro beside LiteRT, and prints the findings.

The first line has both runtimes' outputs over some calls, as JSON. Each further line is a smaller arena that worked.
It has a process of its own because the runtime reports on stderr, and may abort when out of room.
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tflite_micro.python.tflite_micro import runtime

_COMPARED_CALLS = 4


def main(path: str, warm_up_calls: int) -> None:
    content = Path(path).read_bytes()
    lite = Interpreter(model_content=content)
    lite.allocate_tensors()
    # Ample room for every tensor at once, with its bookkeeping and a kernel's scratch.
    arena = 2**14 + sum(256 + 16 * int(np.prod(tensor["shape"])) for tensor in lite.get_tensor_details())
    micro = runtime.Interpreter.from_bytes(content, arena_size=arena)
    rng, inputs, outputs = np.random.default_rng(0), lite.get_input_details(), lite.get_output_details()
    latest: dict[str, np.ndarray] = {}
    pairs: list[list[list[float]]] = [[[], []] for _ in outputs]
    names = {detail["name"] for detail in outputs}
    for call in range(warm_up_calls + _COMPARED_CALLS):
        # Both runtimes go on from LiteRT's state, so that their different rounding does not add up.
        for index, detail in enumerate(inputs):
            largest = {np.float32: 0.1, np.int16: 2000}.get(detail["dtype"], 2)  # Other integers may be token ids.
            value = rng.uniform(0, largest, detail["shape"]).astype(detail["dtype"])
            if (state := f"next_{detail['name']}") in names:
                value = latest.get(state, np.zeros_like(value))
            micro.set_input(value, index)
            lite.set_tensor(detail["index"], value)
        lite.invoke()
        latest = {detail["name"]: lite.get_tensor(detail["index"]) for detail in outputs}
        if call >= warm_up_calls:
            micro.invoke()
            for index, (detail, (found, expected)) in enumerate(zip(outputs, pairs, strict=True)):
                found += micro.get_output(index).ravel().tolist()
                expected += latest[detail["name"]].ravel().tolist()
    print(json.dumps(pairs))
    while True:  # Until the arena is too small, which ends the process one way or another.
        print(arena, flush=True)
        arena -= max(arena // 512, 1) * 16
        runtime.Interpreter.from_bytes(content, arena_size=arena).invoke()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
