"""What mpjax reads of JAX that JAX does not document. A failure here names what has gone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify
from jax.sharding import AxisType

from mpjax._jaxpr import compat
from mpjax._jaxpr.control import read
from mpjax._jaxpr.name_stacks import recording, scopes_of
from mpjax._jaxpr.record import Record
from tests.devices import make_mesh

X = np.ones(3, np.float32)


def only_equation(fn, *args):
    (eqn,) = jax.make_jaxpr(fn)(*args or (X,)).eqns
    return eqn


def sine(x):
    return lax.sin(x)


def test_a_scan_says_how_many_operands_are_constants_and_carried():
    def fn(c, x):
        return lax.scan(lambda s, y: ((s[0] * c + y, s[1] * y), None), (c, c), x)

    eqn = only_equation(fn, X[0], X)
    assert compat.scan_layout(eqn.params, eqn.invars) == (1, 2)


def test_a_jaxpr_parts_from_its_constants():
    jaxpr, consts = compat.split_consts(jax.make_jaxpr(lambda x: x * jnp.asarray(X))(X))
    assert len(jaxpr.constvars) == len(consts)
    assert [eqn.primitive.name for eqn in jaxpr.eqns][-1] == "mul"


def test_a_name_stack_tells_a_scope_from_a_transposition():
    fn = jax.named_scope("transpose")(sine)
    nodes = {node.name: node for node in read(jax.make_jaxpr(jax.grad(fn))(X[0])).nodes}
    assert not nodes["cos"].record.is_backward
    assert nodes["mul"].record.is_backward
    assert scopes_of(nodes["mul"].record) == ["transpose"]


def test_a_name_stack_marks_what_a_checkpoint_runs_again():
    graph = read(jax.make_jaxpr(jax.grad(jax.checkpoint(sine)))(X[0]))
    nodes = {node.name: node for node, _ in graph.walk()}
    assert nodes["cos"].record.is_recomputed
    assert nodes["mul"].record.is_gradient


def test_a_name_stack_carries_an_entry_of_ours_and_prints_nothing_for_it():
    def fn(x):
        with jax.named_scope("layer"), recording(Record(module="ours")):
            return sine(x)

    traced = jax.jit(jax.grad(fn)).trace(X[0])
    assert {node.record.module for node in read(traced.jaxpr).nodes} == {"ours"}
    assert "jvp(layer)/cos" in traced.lower().as_text(debug_info=True)


def test_a_traceback_gives_its_code_its_lines_and_a_summary():
    traceback, line = only_equation(sine).source_info.traceback, sine.__code__.co_firstlineno + 1
    assert sine.__code__ in dict(compat.frames_of(traceback))
    assert (__file__, line) in compat.lines_of(traceback)
    assert f"test_compat.py:{line}" in compat.source_line(traceback)


def test_a_replay_can_give_new_equations_their_own_tracebacks():
    borrowed = only_equation(lax.cos).source_info.traceback

    def fn(x):
        with recording(Record(), borrowed), compat.own_tracebacks():
            return sine(x)

    assert sine.__code__ in dict(compat.frames_of(only_equation(fn).source_info.traceback))


def test_a_jaxpr_names_the_function_that_it_was_traced_from():
    assert compat.defined_at(only_equation(jax.jit(sine)).params["jaxpr"]) == (__file__, "sine")


def test_a_type_says_over_which_axes_a_value_varies():
    seen, mesh = [], make_mesh((1,), ("data",), (AxisType.Auto,))

    def fn(x, y):
        seen.extend(compat.varying_axes(jax.typeof(each)) for each in (x, y))
        return x

    jax.eval_shape(
        jax.shard_map(fn, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")), X, X
    )
    assert seen == [{"data"}, set()]


def test_a_lowering_tells_its_purpose_and_its_devices():
    probe, seen = jax.extend.core.Primitive("probe"), []
    probe.def_abstract_eval(lambda x: x)

    def lower(context, x):
        numbered = compat.with_numbered_devices(context).module_context.axis_context
        cards = getattr(numbered, "device_assignment", None)
        seen.append((compat.is_export(context), compat.takes_custom_partitioning(context), cards))
        return [x]

    jax.interpreters.mlir.register_lowering(probe, lower)
    jax.jit(probe.bind).lower(X)
    jax.export.export(jax.jit(probe.bind))(X)
    assert seen == [(False, True, (0,)), (True, True, (0,))]
    mesh = make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    for names in ({"x"}, {"x", "y"}):
        specs = {"in_specs": P(), "out_specs": P(), "axis_names": names}
        jax.jit(jax.shard_map(probe.bind, mesh=mesh, **specs)).lower(X)
    assert [takes for _, takes, _ in seen[2:]] == [False, True]


def test_a_sharding_can_be_made_of_devices_numbers():
    shares = compat.tiled_sharding(np.array([[3, 1], [0, 2]])).devices_indices_map((4,))
    assert {card: span.start for card, (span,) in shares.items()} == {3: 0, 1: 0, 0: 2, 2: 2}


def test_a_type_says_whether_it_is_a_term_of_a_sum():
    with jax.set_mesh(make_mesh((1,), ("data",), (AxisType.Explicit,))):
        x = jax.device_put(X, P("data"))
        dot = functools.partial(jnp.dot, out_sharding=P(unreduced={"data"}))
        assert compat.is_unreduced(jax.make_jaxpr(dot)(x, x).out_avals[0])
        assert not compat.is_unreduced(jax.typeof(x))


@pytest.mark.parametrize(("array", "expected"), [(np.asarray, True), (jnp.asarray, False)])
def test_a_tracer_of_vmap_shows_a_numpy_array(array, expected):
    seen = []
    jax.vmap(lambda x: seen.append(compat.holds_numpy_array(x)))(array(X))
    assert seen == [expected]


def test_a_derivative_rule_is_held_as_a_wrapped_function():
    fn = jax.custom_vjp(sine)
    fn.defvjp(lambda x: (sine(x), None), lambda _, g: (g,))
    params = only_equation(fn).params
    assert compat.is_wrapped_function(params["bwd"])
    assert not compat.is_wrapped_function(params["call_jaxpr"])


def test_the_running_transformations_can_be_listed_up_to_a_jit():
    seen = []

    def fn(x):
        seen.append([compat.is_vmap(trace) for trace in compat.open_traces()])
        return x

    jax.make_jaxpr(jax.vmap(lambda x: jax.jvp(fn, (x,), (x,))))(X)
    jax.make_jaxpr(jax.vmap(jax.jit(fn)))(X)
    assert seen == [[False, True], []]


def test_the_sizes_of_the_running_vmaps_are_known_inside_a_jit():
    seen = []

    def fn(x):
        seen.append(compat.mapped_examples())
        return x

    jax.make_jaxpr(jax.vmap(jax.jit(jax.vmap(jax.grad(fn)))))(np.ones((2, 5), np.float32))
    assert (seen, compat.mapped_examples()) == ([10], 1)


def test_a_batching_rule_is_told_the_mesh_axis_of_its_vmap():
    seen, primitive = [], jax.extend.core.Primitive("probe")

    def rule(axis, operands, dims):
        seen.append(compat.mesh_axis_of(axis))
        return operands[0], dims[0]

    jax.interpreters.batching.fancy_primitive_batchers[primitive] = rule
    jax.eval_shape(jax.vmap(primitive.bind, spmd_axis_name="data"), X)
    assert seen == [("data",)]


def test_the_classic_checkpoint_can_be_bound_directly():
    def fn(x):
        return compat.bind_checkpoint(
            lambda: sine(x), prevent_cse=True, differentiated=False, policy=None
        )

    assert only_equation(fn).primitive.name == "remat2"
    assert jax.grad(fn)(0.0) == 1


def with_jvp(x):
    fn = jax.custom_jvp(sine)
    fn.defjvp(lambda primals, tangents: (sine(*primals), *tangents))
    return fn(x)


def with_vjp(x):
    fn = jax.custom_vjp(sine)
    fn.defvjp(lambda x: (sine(x), None), lambda _, g: (g,))
    return fn(x)


@pytest.mark.parametrize(
    ("flag", "fn", "name"),
    [
        ("jax_remat3", lambda x: jax.checkpoint(sine)(x), "remat2"),
        ("jax_custom_jvp3", with_jvp, "custom_jvp_call"),
        ("jax_custom_vjp3", with_vjp, "custom_vjp_call"),
    ],
    indirect=["flag"],
)
def test_a_coming_default_shows_its_body(flag, fn, name):
    assert [node.name for node, _ in read(jax.make_jaxpr(fn)(X)).walk()] == [name, "sin"]


def test_checkify_checks_the_steps_that_a_primitive_stands_for():
    primitive = compat.CheckedPrimitive("opaque")
    primitive.def_abstract_eval(lambda aval, **_: [aval])
    primitive.def_impl(lambda x, **_: [x + 1])
    steps = jax.make_jaxpr(lambda x: [jnp.log(x)])(X)
    checked = checkify.checkify(lambda x: primitive.bind_checked(steps, x), checkify.nan_checks)
    failure, (result,) = checked(-X)
    assert "log" in failure.get() and (result == 0).all()


def test_a_trace_shows_how_far_it_has_come():
    def fn(x):
        ((positions, jaxpr),) = compat.traced_so_far([X, jnp.sin(x)])
        assert positions == [1] and [eqn.primitive.name for eqn in jaxpr.eqns] == ["sin"]
        return jnp.cos(x)

    np.testing.assert_allclose(jax.jit(fn)(X), np.cos(X), rtol=1e-6)


def test_a_trace_knows_its_own_values_and_those_of_the_traces_around_it():
    def fn(x):
        def inner(y):
            is_known_here = compat.is_known_in(compat.current_trace())
            assert [is_known(each) for each in (X, x, y)] == [True, True, False]
            assert is_known_here(x) and is_known_here(y)
            return y

        is_known = compat.is_known_in(compat.current_trace())
        return jax.jit(inner)(x)

    jax.vmap(fn)(X)


def test_a_collective_is_pure_and_a_callback_is_not():
    def fn(x):
        for step, is_pure in (
            (lambda x: lax.axis_index("i"), True),
            (lambda x: jax.debug.callback(print, x), False),
        ):
            eqn = only_equation(step, x)
            assert eqn.effects
            assert compat.is_pure(eqn.primitive, [x] * len(eqn.invars), eqn.params) == is_pure

    jax.vmap(fn, axis_name="i")(X)
