"""`fit_memory`."""

import types

import jax
import pytest

import mpjax
from tests.saving.test_budget import LAYERS, layer, network

GIB = 2**30
X = jax.ShapeDtypeStruct((1500, 32), "float32")


def compile_step(policy):
    step = jax.jit(jax.grad(mpjax.autocast(network(layer), policy)))
    # In fewer layers, what a CPU recomputes at once outweighs all that it would save.
    return step.lower(LAYERS * 4, X).compile()


def peak(compiled):
    plan = compiled.memory_analysis()
    return plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes


class Compiler:
    """Stands for a step whose peak is a function of its budget."""

    def __init__(self, peak_of, text_of=lambda budget: ""):
        self.budgets, self._peak_of, self._text_of = [], peak_of, text_of

    def __call__(self, policy):
        self.budgets.append(budget := float(policy.options["budget"]))
        sizes = {"argument": GIB, "output": GIB, "alias": GIB, "temp": self._peak_of(budget) - GIB}
        plan = types.SimpleNamespace(**{f"{k}_size_in_bytes": n for k, n in sizes.items()})
        text = self._text_of(budget)
        return types.SimpleNamespace(memory_analysis=lambda: plan, as_text=lambda: text)


def rising(budget):
    return (10 + 20 * budget**2) * GIB


@pytest.mark.thorough
@pytest.mark.cpu
def test_the_policy_fits_by_the_compilers_figure():
    least, most = (peak(compile_step(f"bf16/f32,budget={n}")) for n in (0, 1))
    fitted = mpjax.fit_memory(compile_step, "bf16/f32", limit := (least + most) // 2)
    assert least < peak(compile_step(fitted)) <= limit < most


@pytest.mark.thorough
@pytest.mark.cpu
def test_by_default_it_fits_the_device(capsys):
    assert str(mpjax.fit_memory(compile_step, "bf16/f32,budget=0")) == "bf16/f32,budget=1"
    assert "fits in" in capsys.readouterr().err


@pytest.mark.parametrize("memory", [15 * GIB, "15GiB", " 15.0 gib", "15360MiB", "16.106128GB"])
def test_it_comes_close_in_six_compilations_and_keeps_the_other_options(memory):
    compiler = Compiler(rising)
    fitted = mpjax.fit_memory(compiler, "bf16/f32,saved=int8", memory)
    assert 0.45 < float(fitted.options["budget"]) <= 0.5 and fitted.options["saved"] == "int8"
    assert len(compiler.budgets) == len(set(compiler.budgets)) <= 6


def test_a_compiler_that_runs_out_or_squeezes_the_step_means_no_fit():
    def exhausted(budget):
        if budget > 0.6:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm")
        return rising(budget)

    squeezed = Compiler(rising, lambda budget: "%fusion.3.remat2 = f32[8]" * (budget > 0.6))
    for compiler in (Compiler(exhausted), squeezed):
        assert 0.4 < float(mpjax.fit_memory(compiler, "bf16/f32", "80GiB").options["budget"]) <= 0.6


def test_if_nothing_fits_the_error_has_the_least_peak_and_the_cures():
    with pytest.raises(ValueError, match=r"least peak .* is 10.00GiB.*add grads=bf16, stream=bf16"):
        mpjax.fit_memory(Compiler(rising), "bf16/f32,saved=int8", "9GiB")
    with pytest.raises(ValueError, match="does compile_step wrap the model"):
        mpjax.fit_memory(Compiler(lambda _: 10 * GIB), "bf16/f32", "9GiB")


@pytest.mark.parametrize("memory", [70, 0.9, -1, True, "70", "70G", "lots", float("nan"), [GIB]])
def test_a_bad_size_is_refused_before_anything_is_compiled(memory):
    with pytest.raises(ValueError, match="such as '70GiB'"):
        mpjax.fit_memory(pytest.fail, "bf16/f32", memory)


def test_a_step_that_is_not_compiled_is_refused():
    with pytest.raises(TypeError, match="not a Lowered"):
        mpjax.fit_memory(lambda _: jax.jit(abs).lower(1.0), "bf16/f32")
    with pytest.raises(TypeError, match="Got a str first"):
        mpjax.fit_memory("bf16/f32", compile_step)
