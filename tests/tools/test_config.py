import argparse
import dataclasses
import io
import json

import flax.linen as nn
import hydra
import jax
import jax.numpy as jnp
import ml_collections
import pytest
import yaml
from absl import flags
from omegaconf import OmegaConf

from mpjax import Format, PrecisionPolicy, config, get_policy, wrap

BF16, F16 = PrecisionPolicy.BF16FP32, PrecisionPolicy.FP16FP32


def parse_argument(converter, text):
    parser = argparse.ArgumentParser()
    parser.add_argument("--value", type=converter)
    return parser.parse_args([f"--value={text}"]).value


@pytest.mark.parametrize(
    ("converter", "text", "value"),
    [
        (config.parse_policy, " BF16/f32\r", BF16),
        (config.parse_format, "\ufefffloat16 ", Format.FP16),
        (config.parse_formats, "(fp16,bf16)", (Format.FP16, Format.BF16)),
        (config.parse_formats, "['fp16', 'i8']", (Format.FP16, Format.INT8)),
        (config.parse_formats, "fp16", (Format.FP16,)),
        (config.parse_formats, " ( fp16, ) ", (Format.FP16,)),
        (config.parse_formats, "None", (None,)),
        (config.parse_policies, "(bf16/f32, none, 16-mixed,)", (BF16, None, F16)),
        (config.parse_policies, "bf16/f32,c=f16,o=f32,off", (BF16, F16, get_policy("off"))),
        (config.parse_policies, "c=bf16,o=f32; c=f16,o=f32;", (BF16, F16)),
        (config.parse_shape, "512", (512,)),
        (config.parse_shape, "512,1024", (512, 1024)),
        (config.parse_shape, "(512, 1024,)", (512, 1024)),
        (config.parse_shape, "100x8", (100, 8)),
        *((config.parse_bool, text, True) for text in ("yes", "Y", "True", "1", " on")),
        *((config.parse_bool, text, False) for text in ("no", "n", "FALSE", "0", "off")),
    ],
)
def test_converters(converter, text, value):
    assert parse_argument(converter, text) == value


@pytest.mark.parametrize(
    ("converter", "text", "message"),
    [
        (config.parse_policy, "bf61/f32", "Did you mean 'bf16/f32'"),
        (config.parse_format, "flaot16", "Did you mean 'float16'"),
        (config.parse_formats, "fp16,,bf16", "empty item"),
        (config.parse_formats, "()", "empty item"),
        (config.parse_formats, "(fp16,bf16", "Unknown format"),
        (config.parse_policies, "off,bf16", "'bf16/f32'"),
        (config.parse_policies, "c=f16,c=bf16", "twice"),
        *(
            (config.parse_shape, s, "not a shape")
            for s in ("0", "-1", "1.5", "1,024", "5 5", "0x1")
        ),
        (config.parse_bool, "maybe", "Write 'yes' or 'no'"),
    ],
)
def test_argparse_shows_the_cause(converter, text, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_argument(converter, text)
    assert message in capsys.readouterr().err
    with pytest.raises(ValueError):
        converter(text)


def test_the_absl_flag():
    values = flags.FlagValues()
    flag = config.DEFINE_policy("precision", "bf16/f32", "Compute/storage.", flag_values=values)
    assert flag.default is BF16
    values(["train.py", "--precision=16-mixed"])
    assert flag.value is F16
    assert values.flags_into_string() == "--precision=f16/f32\n"
    assert values.find_module_defining_flag("precision") == __name__
    with pytest.raises(flags.IllegalFlagValueError, match="Did you mean 'f16/f32'"):
        values(["train.py", "--precision=f16/f33"])


RULES = {"head": "f32/f32", "**/router": "tf32", "blocks/0": "off"}
FILES = {
    "yaml": 'precision: bf16/f32\nrules:\n  head: f32/f32\n  "**/router": tf32\n  blocks/0: off\n',
    "json": json.dumps({"precision": "bf16/f32", "rules": RULES}, indent=2) + "\n",
    "toml": 'precision = "bf16/f32"\n[rules]\n'
    + "".join(f'"{path}" = "{policy}"\n' for path, policy in RULES.items()),
}
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "spaces": lambda text: text.replace("\n", " \t\n").replace("bf16/f32", " bf16/f32 ").encode(),
}


def assert_is_the_experiment(precision, rules):
    assert get_policy(precision) is BF16
    read = {path: get_policy(policy) for path, policy in rules.items()}
    assert read == {path: get_policy(policy) for path, policy in RULES.items()}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("kind", FILES)
def test_a_config_gives_the_same_policy_however_it_was_saved(kind, saved_as, tmp_path):
    file = tmp_path / f"experiment.{kind}"
    file.write_bytes(SAVED_AS[saved_as](FILES[kind]))
    assert_is_the_experiment(**config.load(file))


def test_load_reads_yaml_numbers_and_merges_and_leaves_values_alone(tmp_path):
    file = tmp_path / "a.yml"
    file.write_text("base: &b {lr: 1e-3, p: 32}\nrun: {<<: *b, p: no}\n'prompt ': 'Once '\n")
    assert config.load(file) == {
        "base": {"lr": 0.001, "p": 32},
        "run": {"lr": 0.001, "p": False},
        "prompt": "Once ",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"precision: f16/f32\nprecision: off\n", "'precision' is set twice"),
        ("a.json", b'{"precision": "f32", "precision ": "off"}', "'precision' is set twice"),
        ("a.toml", b'precision = "f32"\nprecision = "off"\n', "line 2"),
        ("a.yaml", b"rules:\n  **/router: f32\n", "line 2.*quotes around a glob"),
        ("a.yaml", b"precision: off\n# caf\xe9\n", "line 2 is not UTF-8"),
        ("a.yaml", b"rules:\n\thead: f32\n", "line 2.*not tabs"),
        ("a.toml", b"", "expected keys"),
        ("a.toml", b"```toml\na = 1\n```", "line 1.*fence"),
        ("a.yaml", b"precision:bf16/f32", "expected keys"),
        ("a.json", b'{"precision": ', "line 1"),
        ("a.json", b'{"precision": "off",}', "no comma after a last item"),
        ("a.json", b"", "expected keys"),
        ("a.ini", b"", "must end in .yaml"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        config.load(tmp_path / name)


def test_ml_collections():
    experiment = ml_collections.ConfigDict({"precision": "off", "rules": RULES})
    experiment.update_from_flattened_dict({"precision": "bf16/f32"})
    frozen = ml_collections.FrozenConfigDict(json.loads(experiment.to_json()))
    assert_is_the_experiment(frozen.precision, frozen.rules)


def test_hydra_overrides_and_omegaconf(tmp_path):
    (tmp_path / "experiment.yaml").write_text(FILES["yaml"].replace("bf16/f32", "32"))
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        assert get_policy(hydra.compose("experiment").precision) is PrecisionPolicy.FP32FP32
        experiment = hydra.compose("experiment", ["precision=bf16/f32"])
    saved = OmegaConf.create(OmegaConf.to_yaml(experiment))
    assert_is_the_experiment(saved.precision, saved.rules)


TYPED = {"f32/f16": "f32/f16", "off": "off", "32": "f32/f32", "bf16/bf16,state=int8": None}
each_typed = pytest.mark.parametrize(("text", "meant"), [(k, v or k) for k, v in TYPED.items()])


@each_typed
def test_a_pydantic_field_reads_and_writes_a_policy(text, meant):
    pydantic = pytest.importorskip("pydantic")

    class Run(pydantic.BaseModel):
        precision: PrecisionPolicy = PrecisionPolicy.BF16FP32
        head: PrecisionPolicy | None = None
        rules: dict[str, PrecisionPolicy]

    run = Run.model_validate(yaml.safe_load(f"precision: {text}\nrules: {{a: FP16FP32}}"))
    assert run.precision is get_policy(meant)
    assert run.model_dump() == {"precision": meant, "head": None, "rules": {"a": "f16/f32"}}
    assert Run.model_validate_json(run.model_dump_json()) == run == run.model_copy(deep=True)
    for mode in ("validation", "serialization"):
        field = Run.model_json_schema(mode=mode)["properties"]["precision"]
        assert (field["type"], field["default"]) == ("string", "bf16/f32")
    for bad in ("bf61/f32", 1.5, None, ["f32"]):
        with pytest.raises(pydantic.ValidationError, match="precision"):
            Run(precision=bad, rules={})


@dataclasses.dataclass
class TypedRun:
    precision: PrecisionPolicy = PrecisionPolicy.BF16FP32


@each_typed
def test_a_draccus_field_does_so_once_it_is_registered(text, meant):
    draccus = pytest.importorskip("draccus")
    draccus.decode.register(PrecisionPolicy, get_policy)
    run = draccus.parse(TypedRun, args=["--precision", text])
    assert run.precision is get_policy(meant)
    draccus.encode.register(PrecisionPolicy, str)
    assert draccus.load(TypedRun, io.StringIO(draccus.dump(run))) == run
    with pytest.raises(draccus.utils.DecodingError, match="bf16/f32"):
        draccus.decode(TypedRun, {"precision": "bf61/f32"})


@each_typed
def test_a_structured_omegaconf_holds_a_policy_as_a_string(text, meant):
    schema = OmegaConf.structured(dataclasses.make_dataclass("Run", [("precision", str, "f32")]))
    run = OmegaConf.merge(schema, OmegaConf.create(f"precision: {text}"))
    assert get_policy(run.precision) is get_policy(meant)


@pytest.mark.parametrize(
    "container",
    [dict, ml_collections.ConfigDict, ml_collections.FrozenConfigDict, OmegaConf.create],
)
def test_wrap_takes_rules_straight_from_each_config_library(container):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1, name="head")(nn.Dense(2, name="body")(x))

    experiment = container(yaml.safe_load("precision: f32/bf16\nrules: {head: 32}"))
    model = wrap(Model(), experiment["precision"], experiment["rules"])
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((2, 2)))["params"]
    assert params["body"]["kernel"].dtype == jnp.bfloat16
    assert params["head"]["kernel"].dtype == jnp.float32


@pytest.mark.parametrize("text", ["off", "f32/f16", "fp8-row/bf16/f32"])
def test_a_policys_string_survives_being_written_unquoted(text):
    assert str(get_policy(yaml.safe_load(f"precision: {text}")["precision"])) == text
