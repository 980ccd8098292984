"""Passes over a converted TFLite file."""
