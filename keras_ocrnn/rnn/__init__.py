"""The orthogonal cells and sequence layers."""
