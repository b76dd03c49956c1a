import jax
import pytest


@pytest.fixture
def quick_compiler():
    """Quick modes spend their time in XLA's optimizer. The slow tests leave it on."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
