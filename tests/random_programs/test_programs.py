"""The quick run. `make random-programs` is the long one."""

import pytest

from tests.random_programs.check import faults
from tests.random_programs.programs import generate


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_gives_the_plain_answer(seed):
    program = generate(seed)
    found = faults(program)
    assert not found, "\n".join([str(program), *found])
