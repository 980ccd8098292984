"""Copies of layers that compute from constants, in operators that every runtime has."""
