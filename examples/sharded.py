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


def prepare(mesh, sizes, precision, **options):
    """The train step, and the sharded state that it starts from."""
    replicated, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("devices"))

    def shard(array):
        can_split = array.ndim > 1 and len(array) % mesh.size == 0
        return jax.device_put(array, split if can_split else replicated)

    model = mpjax.wrap(language_model.LanguageModel(**sizes, rngs=nnx.Rngs(0)), precision)
    nnx.update(model, jax.tree.map(shard, nnx.state(model)))
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    tx = mpjax.optimizer(adamw, precision, **options)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)  # Its state is sharded as the weights are.

    graph, state = nnx.split({"model": model, "optimizer": optimizer})
    shardings = jax.tree.map(lambda leaf: leaf.sharding if leaf.ndim else replicated, state)

    @functools.partial(jax.jit, in_shardings=(shardings, split), out_shardings=(shardings, None))
    def step(state, passages):
        run = nnx.merge(graph, state)
        loss = language_model.step(run["model"], run["optimizer"], passages)
        return nnx.state(run), loss

    return step, jax.device_put(state, shardings)


def train(step, state, passages, folder, steps):
    """Train up to step `steps`, from the newest checkpoint in `folder` if there is one."""
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder.resolve(), options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            print(f"Resuming from step {done}.")
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        log = harness.Log(folder.name)
        for number in log.track(range(done + 1, steps + 1)):
            batch = np.random.default_rng(number).choice(passages, 4 * jax.device_count())
            state, loss = step(state, batch)
            log.record(loss)
            if number % INTERVAL == 0 or number == steps:
                checkpoints.save(number, args=ocp.args.StandardSave(state))
    print(f"At step {max(done, steps)}, the state's checksum is {checksum(state)}.")
    return state, log.curve


def checksum(state):
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state))
    return hashlib.sha256(data).hexdigest()[:16]


def main(argv=None):
    parser = harness.parser(__doc__, precision="f16/f16")
    parser.add_argument("--checkpoints", type=Path, help="make one run, which resumes from here")
    parser.add_argument("--steps", type=sweep.count, help=f"{STEPS}, or 12 with --quick")
    args = parser.parse_args(argv)
    steps = args.steps or (12 if args.quick else STEPS)
    sizes = MODEL | ({"depth": 1, "length": 8} if args.quick else {})
    passages, _ = language_model.load(sizes["length"])
    mesh = Mesh(jax.devices(), "devices")

    with sweep.x64_if_needed(args.precision), tempfile.TemporaryDirectory() as folder:
        step, state = prepare(mesh, sizes, args.precision, state=args.state, rounding=args.rounding)
        run = functools.partial(train, step, state, passages)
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
