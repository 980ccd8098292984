"""Whole tasks built on the layers."""
