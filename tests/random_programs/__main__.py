"""The long run: `make random-programs ARGS="--first 5000 --count 2000"`."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.random_programs import worker

PROGRAMS_FOR_EACH_PROCESS = 250  # JAX's caches grow with each.


def outcomes(seeds, jobs):
    count = jobs * PROGRAMS_FOR_EACH_PROCESS
    for first in range(0, len(seeds), count):
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), worker.start) as pool:
            yield from pool.map(worker.run, seeds[first : first + count])


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with and without mpjax.")
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="how many programs to run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many at a time")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    failed, seconds = [], 0.0
    for done, (report, cost) in enumerate(outcomes(seeds, arguments.jobs), 1):
        seconds += cost
        if report:
            failed.append(seeds[done - 1])
            print(report, flush=True)
        if done % 25 == 0 or done == len(seeds):
            print(f"{done - len(failed)} of {done} passed, {seconds:.0f} CPU-seconds", flush=True)
    sys.exit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
