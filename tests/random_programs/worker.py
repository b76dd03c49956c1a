"""One process of the long run."""

import gc
import time
import traceback

import jax


def start():
    jax.config.update("jax_num_cpu_devices", 2)  # Before an import makes an array.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(50_000)


def run(seed):
    """The program with its faults, if it has any, and the CPU-seconds that it took."""
    began = time.process_time()
    from tests.random_programs.check import faults
    from tests.random_programs.programs import generate

    program = generate(seed)
    try:
        found = faults(program)
    except Exception as error:
        found = traceback.format_exception(error, limit=-2, chain=False)[1:]
    gc.freeze()
    return found and "\n    ".join([str(program), *found]), time.process_time() - began
