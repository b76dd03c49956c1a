"""The long run: `make random-programs ARGS="--first 5000 --count 2000"`."""

import argparse
import gc
import sys
import time
import traceback

import jax


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with and without mpjax.")
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="how many programs to run")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)  # Before an import makes an array.
    from tests.random_programs.check import faults
    from tests.random_programs.programs import generate

    gc.freeze()
    gc.set_threshold(50_000)
    failed = []
    for done in range(1, arguments.count + 1):
        program = generate(arguments.first + done - 1)
        try:
            found = faults(program)
        except Exception as error:
            found = traceback.format_exception(error, limit=-2, chain=False)[1:]
        if found:
            failed.append(program.seed)
            print(program, *found, sep="\n    ", flush=True)
        if done % 25 == 0 or done == arguments.count:
            seconds = time.process_time()
            print(f"{done - len(failed)} of {done} passed, {seconds:.0f} CPU-seconds", flush=True)
        if done % 200 == 0:
            jax.clear_caches()
    sys.exit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
