"""Sleep staging from one EEG channel."""

from keras_ocrnn.applications import needing

with needing("sleep"):
    from keras_ocrnn.applications.sleep.hypnograms import STAGES, read_hypnogram
    from keras_ocrnn.applications.sleep.model import build_model
    from keras_ocrnn.applications.sleep.nights import Night, read_night, read_nights
    from keras_ocrnn.applications.sleep.recordings import read_recording
    from keras_ocrnn.applications.sleep.stager import Stager, cross_validate, train
    from keras_ocrnn.applications.sleep.staging import Staging

__all__ = [
    "STAGES",
    "Night",
    "Stager",
    "Staging",
    "build_model",
    "cross_validate",
    "read_hypnogram",
    "read_night",
    "read_nights",
    "read_recording",
    "train",
]
