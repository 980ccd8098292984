"""Diagnostics during `fit`."""

import csv
import itertools
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ocrnn.diagnostics import plots
from keras_ocrnn.diagnostics.gradients import gradient_norms
from keras_ocrnn.diagnostics.spectra import summary, time_scales
from keras_ocrnn.files import PathLike, new_output
from keras_ocrnn.rnn.traversal import find_cells, find_stacks


class Recorder(keras.callbacks.Callback):
    """Records each cell's `summary` and pseudospectrum, and each stack's `time_scales`, at the end of epochs.

    Each `fit` writes to a new folder `fit-1`, `fit-2`, ... inside `log_dir`. Cells are numbered as
    `ko.find_cells` lists them.

    Args:
        log_dir: The folder to write under.
        format: `"png"` for pictures and a `summary.csv`, or `"tensorboard"` for an event file.
        every: The number of epochs between records.
        x: A batch of input, to plot `gradient_norms` too.
        y: Its targets, for the gradient of the loss.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[ko.diagnostics.Recorder("logs", every=5, x=x[:32])])
    ```
    """

    def __init__(self, log_dir: PathLike, format: str = "png", every: int = 1, x: Any = None, y: Any = None) -> None:
        super().__init__()
        if format not in ("png", "tensorboard"):
            raise ValueError(f'Argument `format` must be "png" or "tensorboard". Received: format={format!r}')
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"Argument `every` must be a positive integer. Received: every={every!r}")
        plots.new_figure(1, 1)  # A missing extra should stop the run before it trains.
        self.log_dir, self.format, self.every, self.x, self.y = Path(log_dir), format, every, x, y

    def on_train_begin(self, logs: Any = None) -> None:
        for number in itertools.count(1):
            self.folder = self.log_dir / f"fit-{number}"
            if not self.folder.exists():
                break
        self.folder.mkdir(parents=True)
        self._rows: list[dict[str, float]] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if (epoch + 1) % self.every:
            return
        numbers: dict[str, float] = {}
        figures = {}
        for index, cell in enumerate(find_cells(self.model)):
            matrix = keras.ops.convert_to_numpy(cell.recurrent_matrix())
            if np.isfinite(matrix).all():  # What to do about a diverged run is for other callbacks to say.
                numbers |= {f"cell_{index}/{name}": value for name, value in summary(matrix).items()}
                figures[f"cell_{index}_pseudospectrum"] = plots.plot_pseudospectrum(matrix)
        for index, stack in enumerate(find_stacks(self.model)):
            if np.isfinite(list((scales := time_scales(stack)).values())).all():
                numbers |= {f"stack_{index}/{name}": value for name, value in scales.items()}
        if self.x is not None and numbers:
            figures["gradient_norms"] = plots.plot_gradient_norms(gradient_norms(self.model, self.x, self.y))
        pictures = {name: plots.to_png(figure) for name, figure in figures.items()}
        (self._write_files if self.format == "png" else self._write_events)(epoch + 1, numbers, pictures)

    def _write_files(self, epoch: int, numbers: dict[str, float], pictures: dict[str, bytes]) -> None:
        for name, picture in pictures.items():
            with new_output(self.folder / f"{name}_{epoch:04}.png") as draft:
                draft.write_bytes(picture)
        self._rows.append({"epoch": epoch, **numbers})
        with new_output(self.folder / "summary.csv", overwrite=True) as draft, draft.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(self._rows[0]))
            writer.writeheader()
            writer.writerows(self._rows)

    def _write_events(self, epoch: int, numbers: dict[str, float], pictures: dict[str, bytes]) -> None:
        import tensorflow as tf

        with tf.summary.create_file_writer(str(self.folder)).as_default(epoch):
            for name, value in numbers.items():
                tf.summary.scalar(name, value)
            for name, picture in pictures.items():
                tf.summary.image(name, tf.io.decode_png(picture)[None])
            tf.summary.flush()
