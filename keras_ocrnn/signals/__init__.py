"""Layers that turn a raw signal into features, inside the model so that an export takes the signal."""
