"""Classifying short recordings of a voice. A research tool, not a diagnosis."""

from keras_ocrnn.applications import needing

with needing("voice"):
    from keras_ocrnn.applications.voice.audio import read_audio
    from keras_ocrnn.applications.voice.classifier import Classifier, Verdict, cross_validate, train
    from keras_ocrnn.applications.voice.labels import Clip, read_labels

__all__ = ["Classifier", "Clip", "Verdict", "cross_validate", "read_audio", "read_labels", "train"]
