"""Simulate a Taylor-Green vortex under five policies, and check it against its analytic decay."""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mpjax
import mpjax.config
from examples import sweep

POLICIES = ["f64/f64", "f64/f32", "f64/f16", "f32/f32", "f32/f16"]
SPEED, VISCOSITY = 0.03, 0.05  # In cells and steps.
SNAPSHOTS = 20

# The D2Q9 lattice.
DIRECTIONS = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
WEIGHTS = np.outer([1, 4, 1], [1, 4, 1]).reshape(9, 1, 1) / 36


class Outcome(NamedTuple):
    velocities: np.ndarray  # At each snapshot.
    errors: np.ndarray  # Their relative L2 distance from the analytic solution.
    bytes_a_cell: float


def equilibrium(excess_density, velocity):
    """The populations, less those of a fluid at rest, which would take up most of f16's digits."""
    along = 3 * jnp.tensordot(DIRECTIONS, velocity, 1)
    motion = along + along**2 / 2 - 1.5 * (velocity**2).sum(0)
    return WEIGHTS * (excess_density + (1 + excess_density) * motion)


def moments(populations):
    excess_density = populations.sum(0)
    return excess_density, jnp.tensordot(DIRECTIONS.T, populations, 1) / (1 + excess_density)


def step(populations):
    """Collide and stream. Nothing here knows of precision."""
    target = equilibrium(*moments(populations))
    relaxed = populations + (target - populations) / (3 * VISCOSITY + 0.5)
    return jnp.stack([jnp.roll(f, c, (0, 1)) for f, c in zip(relaxed, DIRECTIONS, strict=True)])


def vortex(size, time):
    """The analytic excess density and velocity."""
    k = 2 * np.pi / size
    x, y = k * np.indices((size, size))
    speed = SPEED * np.exp(-2 * VISCOSITY * k**2 * time)
    velocity = speed * np.stack([-np.cos(x) * np.sin(y), np.sin(x) * np.cos(y)])
    return -0.75 * speed**2 * (np.cos(2 * x) + np.cos(2 * y)), velocity


def simulate(precision, size, steps):
    start = mpjax.autocast(equilibrium, precision)  # The result has the storage dtype.
    advance = mpjax.autocast(step, precision)  # Each step runs wide, and is rounded once.

    @jax.jit
    def run(populations):
        populations = jax.lax.fori_loop(0, steps // SNAPSHOTS, lambda _, f: advance(f), populations)
        return populations, moments(populations.astype(float))[1]

    populations = jax.jit(start)(*vortex(size, 0))
    velocities, errors = [], []
    for snapshot in range(1, SNAPSHOTS + 1):
        populations, velocity = run(populations)
        _, exact = vortex(size, snapshot * steps // SNAPSHOTS)
        velocities.append(np.asarray(velocity))
        errors.append(distance(velocities[-1], exact))
    return Outcome(np.array(velocities), np.array(errors), populations.nbytes / size**2)


def distance(velocity, reference):
    return np.linalg.norm(velocity - reference) / np.linalg.norm(reference)


def draw(outcomes, steps, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    flow, decay, error = figure.subplots(1, 3)
    f64, last = outcomes["f64/f64"], list(outcomes)[-1]
    u, v = outcomes[last].velocities[-1]
    figure.colorbar(flow.imshow(np.hypot(u, v).T / SPEED, origin="lower"))
    flow.streamplot(*np.indices(u.shape)[::-1], u.T, v.T, color="white", density=0.7, linewidth=0.6)
    flow.set(title=f"Final speed / initial peak, {last}", xticks=[], yticks=[])

    times = np.arange(1, SNAPSHOTS + 1) * steps // SNAPSHOTS
    exact = [np.abs(vortex(len(u), time)[1]).max() / SPEED for time in times]
    decay.plot(times, exact, "k", label="analytic")
    error.semilogy(times, f64.errors, "k")
    for i, (name, outcome) in enumerate(outcomes.items()):
        style = {"color": f"C{i}", "marker": "os^+x"[i], "fillstyle": "none", "linestyle": ""}
        decay.plot(times, np.abs(outcome.velocities).max((1, 2, 3)) / SPEED, label=name, **style)
        if outcome is not f64:
            error.plot(times, list(map(distance, outcome.velocities, f64.velocities)), **style)
    decay.set(title="Peak speed / initial peak", xlabel="step")
    error.set(title="Velocity's distance from f64/f64", xlabel="step")
    decay.legend()
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", type=mpjax.config.parse_policy, help="only this and f64")
    parser.add_argument("--picture", type=Path, default="vortex.png", help="where to draw it")
    parser.add_argument("--quick", action="store_true", help="take a small lattice")
    args = parser.parse_args(argv)
    if not args.picture.parent.is_dir():
        parser.error(f"--picture: there is no folder {args.picture.parent}.")
    size, steps = (32, 100) if args.quick else (64, 1000)

    outcomes = {}
    for precision in ["f64/f64", args.precision] if args.precision else POLICIES:
        with sweep.x64_if_needed(precision):
            outcomes[str(precision)] = simulate(precision, size, steps)
    f64 = outcomes["f64/f64"].velocities[-1]
    sweep.show(
        outcomes,
        {
            "error against analytic": lambda outcome: f"{outcome.errors[-1]:.2e}",
            "distance from f64/f64": lambda outcome: f"{distance(outcome.velocities[-1], f64):.1e}",
            "bytes a cell": lambda outcome: f"{outcome.bytes_a_cell:.0f}",
        },
    )
    draw(outcomes, steps, args.picture)
    print(f"Drew {args.picture}.")
    return outcomes


if __name__ == "__main__":
    main()
