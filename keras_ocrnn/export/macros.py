"""What every C header says of a stream."""

import re

from ocrnn_runner import Layout


def identifier(name: str, port: str) -> str:
    """The start of the macros that describe one input or output."""
    return re.sub(r"\W", "_", f"{name}_{port}", flags=re.ASCII).upper()


def timing(name: str, layout: Layout) -> list[str]:
    macro = name.upper()
    lines = ["// Times, in steps of the input. The first call ignores its first LEAD steps."]
    lines += [
        f"#define {macro}_{field.upper()} {getattr(layout, field)}" for field in ("steps_per_call", "lead", "delay")
    ]
    if layout.reset_after:
        lines += ["// The state can keep growing. Set it to zero after at most this many steps."]
        lines += [f"#define {macro}_RESET_AFTER {layout.reset_after}"]
    lines.append("// Each output's steps per call, and how many of its first steps mean nothing yet.")
    for port, output in layout.outputs.items():
        stem = identifier(name, port)
        lines += [f"#define {stem}_STEPS {output.rows}", f"#define {stem}_WARM_UP {output.empty}"]
    return [*lines, ""]
