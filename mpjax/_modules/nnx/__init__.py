"""The adapter for Flax NNX."""
