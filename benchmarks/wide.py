"""Times every feature through every interface, at three sizes, beside its best peer. Linux only; about 12 minutes."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import wide_applications
import wide_layers
from common import print_header, print_row

# Each yields rows of: what, size, our milliseconds (with megabytes, if in another process), the peer, and its time.
CASES = {case.__name__: case for case in (*wide_layers.CASES, *wide_applications.CASES)}


def peak_megabytes():
    """Since the last call."""
    found = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    Path("/proc/self/clear_refs").write_text("5")
    return found


def duration(ms):
    return f"{ms:.3g} ms" if ms < 999 else f"{ms / 1e3:.3g} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with mnist.npz, cracks/train/ and voice/svd.csv")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    data = options.data.resolve()
    if len(options.only) > 1:  # A process for each, so that its memory is its own.
        for name in options.only:
            subprocess.run([sys.executable, __file__, data, "--only", name], check=True)
        return
    print_header(options.only[0], "size", "time", "peak MB", "beside", "its time", "times as fast")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for what, size, ours, *peer in CASES[options.only[0]](data):
            ms, megabytes = ours if isinstance(ours, tuple) else (ours, peak_megabytes())
            beside = (peer[0], duration(peer[1]), f"{peer[1] / ms:.2f}") if peer else ("",) * 3
            print_row(what, size, duration(ms), f"{megabytes:,.0f}", *beside)


if __name__ == "__main__":
    main()
