import jax
import pytest
from hypothesis import HealthCheck, settings

from benchmarks import compilers
from tests import cuda_lowering

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    for flag, purpose in {
        "--compile-only": "compile for accelerators with no device, as `make compilers` does",
        "--cuda-lowering": "run on one CPU device what mpjax would give a GPU, but for cuDNN",
    }.items():
        parser.addoption(flag, action="store_true", help=purpose)


def pytest_configure(config):
    is_simulated = config.getoption("cuda_lowering")
    if is_simulated or config.getoption("compile_only"):
        compilers.confine_to_cpu()
    jax.config.update("jax_num_cpu_devices", 1 if is_simulated else 4)
    if is_simulated:
        cuda_lowering.use_on_the_cpu()
    if not is_a_cpu_run(config):  # A reference in plain JAX would be tf32.
        jax.config.update("jax_default_matmul_precision", "highest")


def is_a_cpu_run(config):
    return jax.default_backend() == "cpu" and not config.getoption("cuda_lowering")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and not is_a_cpu_run(item.config):
        pytest.skip("it depends on the CPU's compiler")


@pytest.fixture
def gpu_matmuls():
    with cuda_lowering.gpu_matmuls():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def flag(request):
    """Turns on the JAX option that the test is parametrized with."""
    if not hasattr(jax.config, request.param):
        pytest.skip("this JAX has no such flag")
    jax.config.update(request.param, True)
    yield
    jax.config.update(request.param, False)
