"""A full disk as Python reports it, where TensorFlow does the writing."""

import contextlib
import errno
import os
from collections.abc import Iterator

import tensorflow as tf

from keras_ocrnn.files import PathLike


@contextlib.contextmanager
def plain_os_errors(path: PathLike) -> Iterator[None]:
    """TensorFlow's writers wrap the system's message in errors of their own."""
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        for number in errno.ENOSPC, errno.EDQUOT, errno.EFBIG:
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number), os.fspath(path)) from error
        raise
