"""Builds firmware for an emulated Cortex-M4 and runs it. It needs `arm-none-eabi-gcc` and `qemu-system-arm`."""

import shutil
import subprocess
from pathlib import Path

CORTEX_M4 = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2")
IS_INSTALLED = bool(shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm"))


def build(folder, sources, options=CORTEX_M4):
    """Returns the firmware, which is written to `folder`. Headers are found there too."""
    firmware, startup = Path(folder, "firmware.elf"), Path(__file__).with_name("board.c")
    linking = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm"]
    subprocess.run(
        ["arm-none-eabi-gcc", *options, "-iquote", folder, startup, *sources, *linking, "-o", firmware], check=True
    )
    return firmware


def run(firmware):
    """Returns what it prints. It can open the files beside it, and each instruction takes one nanosecond."""
    board = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-icount", "shift=0", "-semihosting"]
    done = subprocess.run(
        [*board, "-kernel", firmware.name],
        cwd=firmware.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"The firmware ended with status {done.returncode}: {done.stdout[-500:]}{done.stderr}")
    return done.stdout
