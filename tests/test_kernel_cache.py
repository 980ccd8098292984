"""The machine code on disk, and the results that kernels keep in memory."""

import gc
import importlib.util
import inspect
import re
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np
import pytest
from helpers import array, assert_close, on_both_paths, run_python

import keras_ocrnn as ko
import ocrnn_kernel_cache
from keras_ocrnn.native import compiling, memo

pytestmark = pytest.mark.once


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Imports a kernel anew, as a new process would. It multiplies by a constant from a second file."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "kernel.py").write_text("def scaled(x):\n    return FACTOR * x\n")

    def load(factor):
        (tmp_path / "constants.py").write_text(f"FACTOR = {factor}")
        spec = importlib.util.spec_from_file_location("kernel", tmp_path / "kernel.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "kernel", module)
        module.FACTOR = factor
        spec.loader.exec_module(module)
        return ocrnn_kernel_cache.njit(ocrnn_kernel_cache.fingerprint(tmp_path.glob("*.py")))(module.scaled)

    return load


def came_from_the_cache(kernel, expected):
    assert kernel(1) == expected
    return bool(kernel.stats.cache_hits)


def test_a_change_to_any_source_replaces_the_code(fresh_kernel, tmp_path):
    assert [came_from_the_cache(fresh_kernel(factor), factor) for factor in (2, 2, 3, 3)] == [False, True, False, True]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


@pytest.mark.parametrize(
    "damage", [lambda code: b"", lambda code: code[:200], lambda code: code[:900] + bytes(8 * [255]) + code[908:]]
)
def test_a_damaged_file_is_rebuilt(damage, fresh_kernel, tmp_path):
    fresh_kernel(2)(1)
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    assert [came_from_the_cache(fresh_kernel(2), 2) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(tempfile, "TemporaryFile", PermissionError(13, "Read-only")), (Path, "write_bytes", OSError(28, "No space"))],
)
def test_a_disk_that_cannot_be_written_stops_nothing(owner, name, error, fresh_kernel, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise error

    monkeypatch.setattr(owner, name, refuse)
    assert not came_from_the_cache(fresh_kernel(2), 2)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_every_module_that_a_kernel_imports_is_in_the_fingerprint():
    root = Path(inspect.getfile(ko)).parent
    kernels = [path for path in root.rglob("*.py") if "native.compiling import" in path.read_text()]
    imported = {name for path in kernels for name in re.findall(r"from keras_ocrnn\.(\w+)", path.read_text())}
    assert imported | {path.relative_to(root).parts[0] for path in kernels} <= set(compiling._PACKAGES)


def test_a_second_process_compiles_nothing():
    ko.OrRNN(6)(np.ones((2, 5, 3), "float32"))
    script = """
import numpy, keras_ocrnn as ko, ocrnn_kernel_cache
ocrnn_kernel_cache.Cache.save_overload = None
print(ko.OrRNN(6)(numpy.ones((2, 5, 3), "float32")).shape)
"""
    assert run_python(script) == "(2, 6)\n"


def test_w_is_kept_only_while_its_weights_are_equal():
    cell = ko.OrRNNCell(30)
    cell.build((None, 1))
    changes = [
        lambda: cell.recurrent_kernel.assign_add(0.01 * (np.arange(435) == 434)),
        lambda: cell.base_point.assign(np.roll(array(cell.base_point), 1, 0)),
        lambda: cell.base_point.assign(-array(cell.base_point)),
    ]
    for change in changes:
        cell.recurrent_matrix()
        change()
        assert_close(*on_both_paths(lambda: [cell.recurrent_matrix(), cell.recurrent_matrix()]))


def test_what_is_kept_goes_with_the_cell():
    cell = ko.OrRNNCell(30)
    cell(np.ones((1, 2, 1), "float32"))
    slot = cell.parametrization.function._slots.matrix
    assert memo._table[slot].any()
    del cell
    gc.collect()
    assert not memo._table[slot].any()


def test_cells_that_share_a_slot_get_their_own_matrices(monkeypatch):
    monkeypatch.setattr(memo, "new_slot", lambda owner: 7)
    cells = [kind(8, memory="lossless", recurrent_initializer="ones") for kind in (ko.OrRNNCell, ko.PdRNNCell)]
    for cell in cells:
        cell.build((None, 1))
    cells[1].set_weights(cells[0].get_weights())
    found = [cell.recurrent_matrix() for cell in cells]
    with ko.use_path("portable"):
        assert_close(found, [cell.recurrent_matrix() for cell in cells])
