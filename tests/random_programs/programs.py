"""The program that a seed names."""

import dataclasses
import functools

import jax
import numpy as np

from tests.random_programs import containers, effects, heads
from tests.random_programs.drawing import BATCH, HIDDEN, WIDTH, Draw, Step
from tests.random_programs.entries import FROZEN
from tests.random_programs.steps import STEPS

# Each with its share of the programs.
QUANTIZED = dict.fromkeys(
    ["fp8/f32", "fp8-row/bf16", "int8/f32", "mxfp8/f32", "mxfp4/f32", "nvfp4/f32"], 0.7
)
POLICIES = {
    **{"bf16/f32": 14, "bf16/bf16": 5, "f16/f32": 8, "f32/f16": 2, "f16/f16": 2},
    **{"f32/f32": 2, "f32/bf16": 1, "tf32/f32": 1, "f64/f64": 1, "f64/f16": 0.5},
    **QUANTIZED,
    **dict.fromkeys(FROZEN, 0.7),
}
OPTIONS = {"saved=int8": 0.3, "fuse=off": 0.1, "grads=bf16": 0.1, "stream=bf16": 0.15}
BUDGETS = {None: 6, "budget=0": 2, "budget=0.3": 1, "budget=0.7": 1, "budget=1": 1}
ENTRIES = {"autocast": 8, "linen": 4, "nnx": 4, "equinox": 1, "haiku": 1}
OF_FROZEN_WEIGHTS = {"mpjax.value_and_grad": 10, "none": 3}
DERIVATIVES = {**OF_FROZEN_WEIGHTS, "jax.value_and_grad": 6, "jvp": 1, "a gradient penalty": 1}
CONTAINERS = {**dict.fromkeys(containers.CONTAINERS, 1), "checkpoint": 6, "while": 4}
AROUND = {
    None: 18,
    "autocast": 2,
    **dict.fromkeys(["checkpoint", "cond", "vmap", "map", "shard_map", "a mesh"], 1),
}
AROUND_A_HEAD = {"jit": 1, "checkpoint": 2, "vmap": 1, "map": 3, "shard_map": 3, "a mesh": 1}


@dataclasses.dataclass(frozen=True)
class Layer:
    """Some steps inside some containers, of which the innermost is first."""

    draw: Draw
    steps: list[Step]
    containers: list[str]

    def function(self, contain):
        """`contain(name, fn)` puts a function in a container."""
        (first, *others), names = self.steps, self.containers
        parts = [first.run, *(part for step in others for part in (step.prepare, step.run))]
        fn = _on_carry(parts)
        if names and names[0] not in containers.LOOPS:
            fn, names = contain(names[0], fn), names[1:]
        prepare = _on_carry([first.prepare])

        def prepared(carry, *arrays):
            return fn(prepare(carry, *arrays), *arrays)

        return functools.reduce(lambda fn, name: contain(name, fn), names, prepared)


def _on_carry(parts):
    def run(carry, weights, inputs):
        h, state = carry
        arrays = {**weights, **inputs, **state}
        for part in parts:
            h = part(h, arrays)
        return h, {name: arrays[name] for name in state}

    return run


@dataclasses.dataclass(frozen=True)
class Program:
    """A model and its loss, and how mpjax is to run them.

    Attributes:
        around: The container that the model and the terms of its loss are in, outside mpjax.
        blocks: How many blocks an attention is cut into, and how many shapes they may have.
    """

    seed: int
    policy: str
    entry: str
    derivative: str
    around: str | None
    blocks: tuple[int, int]
    x: np.ndarray
    layers: list[Layer]
    ending: heads.Ending

    @property
    def takes_cudnn(self):
        """Whether its attention runs as on a GPU, through the stand-in for cuDNN's kernels."""
        return self.seed % 3 == 0

    @property
    def splits_layers(self):
        """Whether its f32 layers run as on a GPU, in 16-bit parts."""
        return self.policy.startswith(("f32/f16", "f32/bf16")) and self.seed % 3 != 1

    @property
    def containers(self):
        return {self.around, *(name for layer in self.layers for name in layer.containers)}

    def arrays(self, kind):
        """The "weights", the "inputs" or the "state" of each layer."""
        return {f"layer{i}": getattr(layer.draw, kind) for i, layer in enumerate(self.layers)}

    def functions(self, contain):
        return {f"layer{i}": layer.function(contain) for i, layer in enumerate(self.layers)}

    def __str__(self):
        lines = [
            f"seed {self.seed}: {self.policy!r} by {self.entry}, derivative: {self.derivative}, "
            f"around: {self.around}, length: {self.x.shape[1]}, blocks: {self.blocks}"
            + ", with cuDNN" * self.takes_cudnn
            + ", split" * self.splits_layers
        ]
        for i, layer in enumerate(self.layers):
            inside = "".join(f" in {name}" for name in layer.containers)
            lines.append(f"  layer{i}{inside}: {', '.join(layer.draw.words)}")
        return "\n".join(lines)


def _pick(rng, shares):
    weights = np.array(list(shares.values()), float)
    return list(shares)[rng.choice(len(weights), p=weights / weights.sum())]


def generate(seed, spelling=0):
    """Returns the program of `seed`. Another `spelling` writes the same arithmetic anew."""
    rng = np.random.default_rng(seed)
    policy = _pick(rng, POLICIES)
    entry = "linen" if policy in FROZEN else _pick(rng, ENTRIES)
    derivative = _pick(rng, OF_FROZEN_WEIGHTS if policy in FROZEN else DERIVATIVES)
    around, length = _pick(rng, _allowed(AROUND, set())), _pick(rng, {12: 3, 17: 1, WIDTH: 1})
    options = [option for option, chance in OPTIONS.items() if rng.random() < chance]
    options = [] if policy == "f32/f32" else options
    options += filter(None, [_pick(rng, BUDGETS)])
    if derivative == "a gradient penalty" and "saved=int8" in options:  # It is refused.
        options.remove("saved=int8")
    is_quantized = policy in (*QUANTIZED, "int8/int8")
    traits = frozenset({derivative, around, policy, *options, is_quantized and "quantized"})

    x = rng.standard_normal((BATCH, length, WIDTH), np.float32)
    layers = [_first_layer(Draw(rng, length, traits))]
    # Short programs find as much for each second of compiling, and are easier to read.
    is_slow = is_quantized or derivative == "a gradient penalty"
    sizes = _pick(rng, {(1,): 1} if is_slow else {(1,): 6, (2,): 1, (1, 1): 1})
    layers += [_layer(rng, length, traits, size, spelling) for size in sizes]
    has_head = rng.random() < (0.7 if derivative == "none" else 0.3)
    inside = _containers(rng, AROUND_A_HEAD, traits) if has_head else []
    last = Draw(rng, length, traits | set(inside))
    ending = heads.head(last, is_contained=bool(inside)) if has_head else heads.projection(last)
    layers.append(Layer(last, [Step(ending.head)], inside))
    blocks = _pick(rng, {(1, 1): 3, (2, 2): 5, (2, 1): 1, (3, 1): 2, (3, 3): 1})
    policy = ",".join([policy, *options])
    return Program(seed, policy, entry, derivative, around, blocks, x, layers, ending)


def _first_layer(draw):
    start = draw.choice("start", ["the input", "a matmul", "an embedding"], ["a matmul"])
    w = draw.weight(HIDDEN if start == "an embedding" else WIDTH, WIDTH)
    ids = draw.input(draw.rng.integers(HIDDEN, size=(BATCH, draw.length), dtype=np.int32))
    run = {
        "the input": lambda h, a: h / 2,
        "a matmul": lambda h, a: h @ a[w],
        "an embedding": lambda h, a: h / 2 + 8 * a[w][a[ids]],
    }
    return Layer(draw, [Step(run[start])], [])


def _allowed(shares, traits):
    """The containers that go with these traits."""
    barred = set(traits) - {None}
    barred |= effects.barred_beside(traits)
    for kind in (containers.LOOPS, containers.MAPS, containers.MESHES):
        barred |= kind if traits & kind else set()
    barred |= set() if traits & {"none", "jvp"} else {"while"}  # It has no transpose.
    barred |= containers.MESHES if len(jax.devices()) < BATCH else set()
    return {name: share for name, share in shares.items() if name not in barred}


def _containers(rng, shares, traits):
    names = []
    for _ in range(_pick(rng, {0: 3, 1: 5, 2: 2})):
        names.append(_pick(rng, _allowed(shares, {*names, *traits})))
    return names


def _layer(rng, length, traits, size, spelling):
    names = _containers(rng, CONTAINERS, traits)
    stack = (containers.ROUNDS,) if "scan over weights" in names else ()
    draw = Draw(rng, length, traits | set(names), stack, spelling)
    shares = {name: row.share_among(draw.traits) for name, row in STEPS.items()}
    steps, residuals = [], 0.9 if "stream=bf16" in traits else 0.4
    for _ in range(size):
        draw.words.append((name := _pick(rng, shares)).upper())
        step = STEPS[name].build(draw)
        is_residual = step.prepare is Step.prepare and draw.chance("residual", residuals)
        steps.append(Step(lambda h, a, step=step: h + step.run(h, a)) if is_residual else step)
    return Layer(draw, steps, names)
