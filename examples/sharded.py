"""Train the language model sharded over all devices, stop, and resume from an Orbax checkpoint."""

import functools
import hashlib
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import mpjax
from examples import harness, language_model, sweep

STEPS, INTERVAL = 200, 50
MODEL = {"width": 64, "heads": 2, "depth": 2, "length": 32}


def shard(mesh, array):
    """Split a matrix's first axis over the devices, and copy the rest to each."""
    is_split = array.ndim > 1 and len(array) % mesh.size == 0
    return jax.device_put(array, NamedSharding(mesh, P("devices") if is_split else P()))


def checksum(state):
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state))
    return hashlib.sha256(data).hexdigest()[:16]


def train(folder, steps, *, precision, tx, sizes):
    """Train up to step `steps`, from the newest checkpoint in `folder` if there is one."""
    mesh = Mesh(jax.devices(), "devices")
    model = language_model.LanguageModel(**sizes, rngs=nnx.Rngs(0))
    model = mpjax.wrap(model, precision)
    nnx.update(model, jax.tree.map(functools.partial(shard, mesh), nnx.state(model)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)  # Its state is sharded as the weights are.
    # Step counters start on one device. On the mesh, they spare the step a second compilation.
    counters = nnx.state(optimizer, lambda _, variable: variable.ndim == 0)
    nnx.update(optimizer, jax.device_put(counters, NamedSharding(mesh, P())))
    run = nnx.Dict(model=model, optimizer=optimizer)

    training, _ = language_model.load(sizes["length"])
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder.resolve(), options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            print(f"Resuming from step {done}.")
            template = ocp.args.StandardRestore(nnx.state(run))
            nnx.update(run, checkpoints.restore(done, args=template))
        log = harness.Log(precision)
        for step in log.track(range(done + 1, steps + 1)):
            passages = np.random.default_rng(step).choice(training, 4 * mesh.size)
            log.record(language_model.step(model, optimizer, shard(mesh, passages)))
            if step % INTERVAL == 0 or step == steps:
                checkpoints.save(step, args=ocp.args.StandardSave(nnx.state(run)))
    print(f"At step {max(done, steps)}, the state's checksum is {checksum(nnx.state(run))}.")
    return nnx.state(run), log.curve


def main(argv=None):
    parser = harness.parser(__doc__, precision="f16/f16")
    parser.add_argument("--checkpoints", type=Path, help="make one run, which resumes from here")
    parser.add_argument("--steps", type=sweep.count, help=f"{STEPS}, or 12 with --quick")
    args = parser.parse_args(argv)
    steps = args.steps or (12 if args.quick else STEPS)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    run = functools.partial(
        train,
        precision=args.precision,
        tx=mpjax.optimizer(adamw, args.precision, state=args.state, rounding=args.rounding),
        sizes=MODEL | ({"depth": 1, "length": 8} if args.quick else {}),
    )
    with sweep.x64_if_needed(args.precision), tempfile.TemporaryDirectory() as folder:
        if args.checkpoints:
            return run(args.checkpoints, steps)
        unbroken, _ = run(Path(folder, "unbroken"), steps)
        run(Path(folder, "broken"), steps // 2)
        resumed, curve = run(Path(folder, "broken"), steps)
    if checksum(resumed) != checksum(unbroken):
        raise SystemExit("The resumed run differs from the unbroken one.")
    leaves = jax.tree.leaves(resumed)
    held = sum(leaf.nbytes for leaf in leaves)
    on_one = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    print("The resumed run equals the unbroken one, bit for bit.")
    print(f"Each of {jax.device_count()} devices holds {on_one:,} of its {held:,} bytes.")
    return resumed, curve


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # Accelerators, if there are any, are used instead.
    main()
