"""Finding the rules that a model needs."""
