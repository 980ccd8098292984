"""One worker of tests/test_distributed.py: `python distributed_worker.py FOLDER [EPOCH_TO_DIE_IN]`."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_ocrnn as ko


def train(strategy, callbacks=()):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 6, 2)).astype("float32"), rng.normal(size=(64, 1)).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(16)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = ko.OCRNNModel([keras.Input((None, 2)), ko.OrRNN(6, activation="tanh"), keras.layers.Dense(1)])
        recurrent = keras.optimizers.SGD(0.2, momentum=0.5)
        model.compile("adam", "mse", metrics=["mae"], recurrent_optimizer=recurrent, rebase_every=3)
    history = model.fit(dataset, validation_data=dataset, epochs=4, verbose=0, shuffle=False, callbacks=list(callbacks))
    predictions = model.predict(x, batch_size=16, verbose=0)
    return [
        *model.get_weights(),
        predictions,
        [history.history[name][-1] for name in ("loss", "mae", "val_loss")],
    ], history.epoch


if __name__ == "__main__":
    strategy, folder = tf.distribute.MultiWorkerMirroredStrategy(), Path(sys.argv[1])

    def die(epoch, logs):
        if [str(epoch)] == sys.argv[2:]:
            os.kill(os.getpid(), signal.SIGKILL)

    backup = keras.callbacks.BackupAndRestore(folder / "backup")
    results, epochs = train(strategy, [backup, keras.callbacks.LambdaCallback(on_epoch_begin=die)])
    np.savez(folder / "results.npz", *results, epochs)
