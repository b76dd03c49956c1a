"""The adapter for Flax linen."""
