"""Copper-silver clusters with exact energies and forces, named as `ATOMISTIC` names them."""

import jax
import jax.numpy as jnp
import numpy as np

ATOMS = 13
COPPER, SILVER = 29, 47
PAIRS = np.int32(np.nonzero(~np.eye(ATOMS, dtype=bool)))


def potential(positions, numbers):
    """A many-body energy of Gupta's form, in eV and Å: repulsion, less a density's square root."""
    i, j = PAIRS
    radii = jnp.where(numbers == COPPER, 1.28, 1.44)
    strain = jnp.linalg.norm(positions[i] - positions[j], axis=-1) / (radii[i] + radii[j]) - 1
    density = jax.ops.segment_sum(1.44 * jnp.exp(-5.4 * strain), i, ATOMS)
    return (0.09 * jnp.exp(-11 * strain)).sum() - jnp.sqrt(density).sum()


def sample(rng, batches, size):
    """Batches of `size` shaken icosahedra, each centred on the origin, with atoms concatenated."""
    golden = (1 + 5**0.5) / 2
    corners = [np.roll([0, a, b], k) for a in (-1, 1) for b in (-golden, golden) for k in range(3)]
    ideal = 2.55 * np.array([[0, 0, 0], *corners]) / np.hypot(1, golden)
    positions = (ideal + rng.normal(0, 0.1, (batches, size, ATOMS, 3))).astype(np.float32)
    numbers = rng.choice(np.int32([COPPER, SILVER]), (batches, size, ATOMS))
    label = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(potential))))
    energies, gradients = map(np.asarray, label(positions, numbers))
    idx_i, idx_j = (np.add.outer(ATOMS * np.arange(size), index).ravel() for index in PAIRS)
    return [
        {
            "N": np.full(size, ATOMS),
            "Za": numbers[k].ravel(),
            "Ra": positions[k].reshape(-1, 3),
            "idx_i": idx_i,
            "idx_j": idx_j,
            "E": energies[k],
            "Fa": -gradients[k].reshape(-1, 3),
        }
        for k in range(batches)
    ]
