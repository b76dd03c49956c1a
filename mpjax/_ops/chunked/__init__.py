"""A head with its loss and their gradients as one operation, a chunk of tokens at a time."""
