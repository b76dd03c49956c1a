"""Times casting a tree of many small leaves, in mpjax and in jmp: `python -m benchmarks.casts`."""

import argparse
import platform
import statistics
import time

import jax
import jmp
import numpy as np

import mpjax


def make_tree(leaves, width):
    """Kernels and biases in turn, as a deep model's parameters are."""
    shapes = ((width, width), (width,))
    return {f"p{i}": jax.device_put(np.ones(shapes[i % 2], np.float32)) for i in range(leaves)}


def seconds(cast, tree):
    start = time.perf_counter()
    result = jax.block_until_ready(cast(tree))
    elapsed = time.perf_counter() - start
    del result  # Freed after the clock stops, for both libraries.
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=500)
    parser.add_argument("--width", type=int, default=16, help="a kernel is width x width")
    parser.add_argument("--repeats", type=int, default=100)
    args = parser.parse_args()

    tree = make_tree(args.leaves, args.width)
    casts = {
        "jmp": jmp.get_policy("p=f32,c=bf16").cast_to_compute,
        "mpjax": mpjax.get_policy("bf16/f32").cast_to_compute,
    }
    first = {name: seconds(cast, tree) for name, cast in casts.items()}
    rounds = [
        {name: seconds(cast, tree) for name, cast in casts.items()} for _ in range(args.repeats)
    ]
    median = {name: statistics.median(times[name] for times in rounds) for name in casts}

    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, jmp {jmp.__version__}, {device}, {platform.machine()}")
    print(f"{args.leaves} leaves, f32 to bf16, median of {args.repeats} interleaved calls")
    for name in casts:
        print(f"{name:6} {median[name] * 1e3:7.2f} ms   first call {first[name] * 1e3:5.0f} ms")
    print(f"mpjax is {median['jmp'] / median['mpjax']:.1f}x as fast as jmp")


if __name__ == "__main__":
    main()
