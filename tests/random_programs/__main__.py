"""The long run: `make random-programs ARGS="--first 5000 --count 2000"`."""

import argparse
import gc
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import jax

PROGRAMS_FOR_EACH_PROCESS = 300  # JAX's caches grow with each.


def _start():
    jax.config.update("jax_num_cpu_devices", 2)  # Before an import makes an array.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(50_000)


def _run(seed):
    """The program with its faults, if it has any, and the CPU-seconds that it took."""
    start = time.process_time()
    from tests.random_programs.check import faults
    from tests.random_programs.programs import generate

    program = generate(seed)
    try:
        found = faults(program)
    except Exception as error:
        found = traceback.format_exception(error, limit=-2, chain=False)[1:]
    gc.freeze()
    return found and "\n    ".join([str(program), *found]), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with and without mpjax.")
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="how many programs to run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many at a time")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    failed, seconds = [], 0.0
    with ProcessPoolExecutor(
        arguments.jobs,
        multiprocessing.get_context("spawn"),
        _start,
        max_tasks_per_child=PROGRAMS_FOR_EACH_PROCESS,
    ) as pool:
        for done, (report, cost) in enumerate(pool.map(_run, seeds), 1):
            seconds += cost
            if report:
                failed.append(seeds[done - 1])
                print(report, flush=True)
            if done % 25 == 0 or done == len(seeds):
                print(
                    f"{done - len(failed)} of {done} passed, {seconds:.0f} CPU-seconds", flush=True
                )
    sys.exit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
