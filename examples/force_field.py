"""Train a neural force field on energies and forces, under mpjax and under a whole-tree cast."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpjax
from examples import clusters, harness, sweep
from mpjax.fields import ATOMISTIC

STEPS = 2000
ENERGY_PER_ATOM = -2.6  # In eV, roughly. The network learns the rest.


class ForceField(nn.Module):
    """Messages between atoms, filtered by their distance. Returns each cluster's energy."""

    depth: int
    width: int = 32

    @nn.compact
    def __call__(self, batch):
        i, j, counts = batch["idx_i"], batch["idx_j"], batch["N"]
        distances = jnp.linalg.norm(batch["Ra"][i] - batch["Ra"][j], axis=-1, keepdims=True)
        centres = jnp.linspace(1.5, 6, 16, dtype=distances.dtype)
        basis = jnp.exp(-4 * (distances - centres) ** 2)

        unit_normal = nn.initializers.normal(1)
        x = nn.Embed(clusters.SILVER + 1, self.width, embedding_init=unit_normal)(batch["Za"])
        for _ in range(self.depth):
            messages = nn.Dense(self.width)(x)[j] * nn.Dense(self.width, use_bias=False)(basis)
            received = jax.ops.segment_sum(messages, i, len(x)) / 4
            x = x + nn.Dense(self.width)(nn.silu(nn.Dense(self.width)(received) + x))
        energies = nn.Dense(1)(nn.silu(nn.Dense(self.width)(x)))[:, 0] + ENERGY_PER_ATOM
        cluster = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=len(x))
        return jax.ops.segment_sum(energies, cluster, len(counts))


class Outcome(NamedTuple):
    force_error: float  # Root mean square on held-out clusters, in meV/Å.
    energy_error: float  # Likewise, in meV.
    arithmetic_error: float  # The forces' distance from those of the same weights in f32.


def with_forces(energy_fn):
    def predict(params, batch):
        energies, pullback = jax.vjp(lambda r: energy_fn(params, batch | {"Ra": r}), batch["Ra"])
        return {"E": energies, "Fa": -pullback(jnp.ones_like(energies))[0]}

    return predict


@functools.partial(jax.jit, static_argnums=0)
def predict_in_f32(plain, params, batch):
    return with_forces(mpjax.wrap(plain, "f32/f32").apply)(params, batch)


def train(plain, initial, training, held_out, precision, *, whole_tree=False, **options):
    policy = mpjax.get_policy(precision)
    model = mpjax.wrap(plain, policy)  # 1. Wrap the model.
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, len(training)))
    adam = optax.chain(optax.clip_by_global_norm(1.0), adam)
    tx = mpjax.optimizer(adam, policy, **options)  # 2. Wrap the optimizer.

    @with_forces
    def predict(params, batch):
        if whole_tree:  # The usual way without mpjax, for comparison.
            return plain.apply(*policy.cast_to_compute((params, batch))).astype(jnp.float32)
        batch = policy.cast_to_compute(batch, fields=ATOMISTIC)  # Positions and targets stay wide.
        ATOMISTIC.check(batch)
        return model.apply(params, batch)

    def loss_fn(params, batch):
        predicted = predict(params, batch)
        energy, forces = (jnp.mean((predicted[name] - batch[name]) ** 2) for name in ("E", "Fa"))
        return forces + 0.01 * energy

    @jax.jit
    def step(params, opt_state, batch):
        loss, grads = mpjax.value_and_grad(loss_fn, opt_state)(params, batch)  # 3. Scale the loss.
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    params = policy.cast_to_param(initial)
    opt_state = jax.jit(tx.init)(params)
    log = harness.Log(f"{precision} cast" if whole_tree else precision)
    for batch in log.track(training):
        params, opt_state, loss = step(params, opt_state, batch)
        log.record(loss)

    predicted = jax.jit(predict)(params, held_out)
    in_f32 = predict_in_f32(plain, params, held_out)
    pairs = [("Fa", held_out), ("E", held_out), ("Fa", in_f32)]
    errors = (np.subtract(predicted[name], reference[name]) for name, reference in pairs)
    return Outcome(*(1000 * float(np.sqrt(np.mean(error**2))) for error in errors))


def main(argv=None):
    parser = harness.parser(__doc__, precision=None)
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    args = parser.parse_args(argv)
    rng = np.random.default_rng(0)
    training = clusters.sample(rng, 100 if args.quick else STEPS, size=4)
    (held_out,) = clusters.sample(rng, 1, size=32 if args.quick else 256)
    plain = ForceField(depth=1 if args.quick else 2)
    initial = jax.jit(plain.init)(jax.random.key(args.seed), training[0])

    run = functools.partial(train, plain, initial, training, held_out)
    outcomes = {"f32/f32": run("f32/f32")}
    options = {"state": args.state, "rounding": args.rounding}
    for precision in [args.precision] if args.precision else ["bf16/f32", "f16/f32"]:
        for name, whole_tree in [(f"{precision}", False), (f"{precision}, whole-tree cast", True)]:
            with sweep.x64_if_needed(precision):
                outcomes[name] = run(precision, whole_tree=whole_tree, **options)
    print(f"The true forces' root mean square is {1000 * held_out['Fa'].std():.0f} meV/Å.")
    sweep.show(
        outcomes,
        {
            "force error, meV/Å": lambda outcome: f"{outcome.force_error:.1f}",
            "energy error, meV": lambda outcome: f"{outcome.energy_error:.1f}",
            "forces' distance from f32, meV/Å": lambda outcome: f"{outcome.arithmetic_error:.1f}",
        },
    )
    return outcomes


if __name__ == "__main__":
    main()
