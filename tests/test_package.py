"""The package's shape: its public names, its layers, and what it takes from its dependencies."""

import ast
import graphlib
import importlib.util
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import mpjax
from mpjax._versions import check_flax

PACKAGE = Path(mpjax.__file__).parent

# Users' code depends on these. Adding one is a promise, and removing one breaks them.
PUBLIC = {
    "mpjax": """
        Field Fields Format LossScale PerformanceWarning Precision PrecisionPolicy autocast config
        convert fields fit_memory get_format get_policy grad inspect loss_scaling master_weights
        optimizer stats tune unwrap value_and_grad wrap
    """,
    "mpjax.config": """
        DEFINE_policy load parse_bool parse_format parse_formats parse_policies parse_policy
        parse_shape
    """,
    "mpjax.fields": "ATOMISTIC Field Fields",
}

MAY_IMPORT = {
    "_formats": set(),
    "_jaxpr": set(),
    "_policy": {"_formats", "_jaxpr"},
    "_ops": {"_formats", "_jaxpr"},
    "_autocast": {"_formats", "_policy", "_jaxpr", "_ops"},
    "_optimizer": {"_formats", "_policy", "_jaxpr", "_ops"},
    "_modules": {"_formats", "_policy", "_jaxpr", "_autocast"},
    "_training": {"_policy", "_jaxpr", "_ops", "_autocast", "_optimizer", "_modules"},
    "_tools": {
        "_formats",
        "_policy",
        "_jaxpr",
        "_ops",
        "_autocast",
        "_optimizer",
        "_modules",
        "_training",
        "config",
    },
    "config": {"_formats", "_policy", "_config_file"},
    "_config_file": set(),
    "fields": {"_policy"},
    "_versions": set(),
    "__main__": {"_tools"},
}
EXTRAS = ("matplotlib", "safetensors", "sklearn", "jmp", "torch", "hydra", "ml_collections")
EXTRAS += ("equinox", "haiku")


def names_used(source, package):
    """The full dotted name of all that `source` imports, or reaches through an import."""
    nodes = list(ast.walk(ast.parse(source)))
    bound = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                bound[alias.asname or root] = alias.name if alias.asname else root
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                bound[alias.asname or alias.name] = f"{module}.{alias.name}"
                yield f"{module}.{alias.name}"
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in bound and rest.replace(".", "").isidentifier():
                yield f"{bound[root]}.{rest}"


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


@pytest.fixture(scope="module")
def uses():
    """Each source file's path within the package, paired with each name that it uses."""
    return [
        (path.relative_to(PACKAGE), name)
        for path in PACKAGE.rglob("*.py")
        for name in names_used(
            path.read_text("utf-8"), ".".join(path.parent.relative_to(PACKAGE.parent).parts)
        )
    ]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import jax._src.core", "jax._src.core"),
        ("from jax import _src", "jax._src"),
        ("def f():\n    import jax\n    jax._src.core.f()", "jax._src.core.f"),
        ("from flax import linen as nn\nnn.module._context", "flax.linen.module._context"),
        ("from .._autocast import plan", "mpjax._autocast.plan"),
    ],
)
def test_the_scan_sees_each_way_to_reach_a_name(source, name):
    assert name in names_used(source, "mpjax._optimizer")
    assert is_private(name)


@pytest.mark.thorough
def test_no_private_name_of_a_dependency_is_used(uses):
    foreign = [(path, name) for path, name in uses if not name.startswith("mpjax.")]
    assert [(path, name) for path, name in foreign if is_private(name)] == []


def test_each_layer_imports_only_from_those_above_it(uses):
    faults = []
    for path, name in uses:
        layer = path.parts[0].removesuffix(".py")
        package, target, *_ = [*name.split("."), None]
        is_checked = package == "mpjax" and layer != "__init__"
        if is_checked and target not in {layer, *MAY_IMPORT[layer]}:
            faults.append((path, name))
    assert faults == []


def test_no_modules_import_each_other_in_a_circle(uses):
    def module_of(path):
        return ".".join(("mpjax", *path.with_suffix("").parts)).removesuffix(".__init__")

    modules = {module_of(path) for path, _ in uses}
    imports = {module: set() for module in modules}
    for path, name in uses:
        parts = name.split(".")
        prefixes = (".".join(parts[:end]) for end in range(len(parts), 1, -1))
        imports[module_of(path)].update([prefix for prefix in prefixes if prefix in modules][:1])
    graphlib.TopologicalSorter(imports).prepare()  # It raises, with the circle.


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_frozen_and_documented(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [each for each in module.__all__ if not inspect.getdoc(getattr(module, each))] == []


def test_nothing_else_looks_public():
    visible = {name for name in vars(mpjax) if not name.startswith("_")}
    assert visible == set(mpjax.__all__)


@pytest.mark.thorough
def test_import_starts_no_back_end_and_needs_no_extra():
    # With no such platform, whatever starts a back end raises. The last lines show that it does.
    script = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import mpjax, mpjax.config, mpjax.fields, mpjax._tools.cli
import jax, optax
mpjax.optimizer(optax.adam(1e-3), mpjax.get_policy("f16/f32"))
try:
    jax.devices()
except RuntimeError as error:
    print(error)
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "JAX_PLATFORMS": "absent"},
        cwd=PACKAGE.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "absent" in result.stdout


@pytest.mark.thorough
@pytest.mark.parametrize("flax_version", ["0.12.9", "0.12.10"])
def test_a_flax_that_jax_cannot_import_is_refused_with_the_cure(flax_version, tmp_path):
    (metadata := tmp_path / f"flax-{flax_version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: flax\nVersion: {flax_version}\n")
    script = "import jax; jax.__version_info__ = (0, 11, 2); import mpjax._versions"
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{PACKAGE.parent}"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    is_refused = b"pip install --upgrade 'flax>=0.12.10'" in result.stderr
    assert is_refused == (flax_version == "0.12.9")


def test_a_jax_that_is_too_new_for_flax_is_refused_with_the_cure():
    check_flax((0, 12, 1), "0.12.12")
    with pytest.raises(ImportError, match=r"pip install 'jax<0\.12\.2'"):
        check_flax((0, 12, 2), "0.12.12")
