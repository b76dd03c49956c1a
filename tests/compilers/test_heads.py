import jax
import jax.numpy as jnp
import optax
import pytest

import mpjax
from benchmarks import compilers, hlo

WIDTH, CLASSES = 256, 2**15


@pytest.mark.usefixtures("h100")
def test_two_chunks_gather_a_sharded_head_once():
    rows = jax.NamedSharding(jax.sharding.Mesh(compilers.devices("h100"), "x"), jax.P("x"))
    state = mpjax.optimizer(optax.sgd(1.0), "bf16/f32").init(jnp.zeros(1))

    def loss(w, x):
        return jax.nn.logsumexp(mpjax.autocast(jnp.matmul, "bf16/f32")(x, w), -1).mean()

    shapes = (WIDTH, CLASSES), (4, 4096, WIDTH)
    arguments = (jax.ShapeDtypeStruct(shape, jnp.float32, sharding=rows) for shape in shapes)
    traced = jax.jit(mpjax.grad(loss, state, (0, 1)), out_shardings=rows).trace(*arguments)
    text = traced.lower().compile(compilers.H100_OPTIONS).as_text()
    assert "mpjax_chunked" in str(traced.jaxpr)
    assert hlo.collectives(text)["gathers"] == 2 * WIDTH * CLASSES
