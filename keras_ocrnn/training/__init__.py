"""The training step with two optimisers and a moving base point."""
