"""`mpjax convert` destroys, hides, drops and exposes no file."""

import errno
import os
import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file, save_file

from mpjax._tools.weights.conversion import Conversion
from tests.tools.test_convert_checkpoints import (
    INDEX,
    command,
    flat,
    load_orbax,
    load_shards,
    save_orbax,
    save_shards,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and permissions")
TENSORS = {"a": np.float32([1, 2]), "b": np.float32([3, 4])}
IN, OUT = pathlib.Path("in"), pathlib.Path("out")


def save_single(tensors, folder):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")


FOLDERS = {
    "single": (save_single, lambda folder: load_file(folder / "model.safetensors")),
    "shards": (save_shards, load_shards),
    "orbax": (
        lambda tensors, folder: save_orbax(tensors, folder.absolute()),
        lambda folder: flat(load_orbax(folder.absolute())),
    ),
}
each_kind = pytest.mark.parametrize("kind", FOLDERS)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = os.umask(0o022)
    yield
    os.umask(mask)


def save(kind, folder=IN, tensors=TENSORS):
    FOLDERS[kind][0](tensors, folder)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def write(path, text="text"):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(path).write_text(text)


def snapshot(folder="."):
    paths = pathlib.Path(folder).rglob("*")
    return {path: path.is_file() and path.read_bytes() for path in paths}


def mode(path):
    return os.stat(path).st_mode & 0o777


def assert_is_converted(kind, folder=OUT):
    tensors = FOLDERS[kind][1](folder)
    assert tensors.keys() == TENSORS.keys()
    for name, x in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], x.astype(jnp.bfloat16), strict=True)


@pytest.fixture
def refusal(capsys):
    """Gives the message of a run that fails and changes nothing."""

    def run(source, target, *options):
        before = snapshot()
        assert command(source, target, "bf16", *options) == 1
        assert snapshot() == before
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("make", [write, pathlib.Path.touch, lambda p: p.symlink_to("nowhere")])
def test_a_file_is_replaced_only_by_force(make, refusal):
    save_file(TENSORS, IN)
    make(OUT)
    assert "--force" in refusal(IN, OUT)
    assert command(IN, OUT, "bf16", "--force") == 0
    assert load_file(OUT)["a"].dtype == jnp.bfloat16


@each_kind
def test_a_folder_must_be_empty_and_force_keeps_what_is_no_checkpoint(kind, refusal):
    save(kind)
    (empty := pathlib.Path("empty")).mkdir()
    assert command(IN, empty, "bf16") == 0
    assert_is_converted(kind, empty)
    kept = ["out/.git/HEAD", "out/notes.txt", "out/other_run.safetensors"]
    for path in kept:
        write(path)
    assert "--force" in refusal(IN, OUT)
    assert command(IN, OUT, "bf16", "--force") == 0
    assert_is_converted(kind)
    assert all(map(os.path.exists, kept))


@pytest.mark.parametrize(
    ("old", "new"),
    [("single", "shards"), ("shards", "single"), ("orbax", "orbax"), ("orbax", "single")],
)
def test_force_leaves_nothing_of_the_old_checkpoint(old, new):
    save(new)
    save(old, OUT, {name: np.float32([7]) for name in "abc"})
    if new != "orbax":
        write("out/model-00003-of-00009.safetensors")
    write("out/notes.txt")
    write("out/.git/HEAD")
    assert command(IN, OUT, "bf16", "--force") == command(IN, "fresh", "bf16") == 0
    assert {*os.listdir(OUT)} == {*os.listdir("fresh"), "notes.txt", ".git"}
    assert_is_converted(new)


def test_a_file_and_an_index_of_one_model_are_never_put_together(refusal):
    save("shards")
    save("single", OUT)
    assert "stands beside it" in refusal(IN, OUT / INDEX, "--force")
    assert "stands beside it" in refusal(OUT, IN / "model.safetensors", "--force")
    save_file(TENSORS, IN / "model.safetensors")
    assert "holds both" in refusal(IN, "new")
    assert command(IN / INDEX, "new", "bf16") == 0
    assert not os.path.exists("new/model.safetensors")


@each_kind
@pytest.mark.parametrize(
    "target",
    ["in", "in/new", "in/step", "beside/../in/new", "alias", "alias/new", "beside/new", "in/.x/a"],
)
def test_out_is_never_inside_in(kind, target, refusal):
    save(kind)
    for path in ("in/step/config.json", "beside/file", "hidden/file"):
        write(path)
    os.symlink("in", "alias")
    os.symlink("../beside", "in/linked")
    os.symlink("../hidden", "in/.x")
    assert "the input" in refusal(IN, target, "--force")


@pytest.mark.parametrize("way", ["folder", "link to it", "hard link", "link to a file", "chain"])
def test_in_is_never_inside_out(way, refusal):
    OUT.mkdir()
    source = OUT / "base" if way == "folder" else IN
    save("single", OUT / "base" if way in ("folder", "link to it") else IN)
    write("out/sub/blob")
    if way == "link to it":
        IN.symlink_to("out/base")
    elif way == "hard link":
        os.link(IN / "model.safetensors", OUT / "model.safetensors")
    elif way == "link to a file":
        os.symlink("../out/sub/blob", IN / "tokenizer.json")
    elif way == "chain":
        write("blob")
        os.symlink("../../blob", "out/sub/step")
        (IN / "sub").mkdir()
        os.symlink("../../out/sub/step", "in/sub/tokenizer.json")
    assert "the input" in refusal(source, OUT, "--force")


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_move_leaves_the_old_folder(error, monkeypatch):
    save("shards")
    save("single", OUT)
    for folder in ("in", "out"):
        write(f"{folder}/pooling/config.json", folder)
    before, replace = snapshot(), os.replace
    for failing in range(6):  # Two entries go, and four come.
        calls = iter(range(99))

        def fail_once(*paths, calls=calls, failing=failing):
            if next(calls) == failing:
                raise error
            replace(*paths)

        monkeypatch.setattr(os, "replace", fail_once)
        assert command(IN, OUT, "bf16", "--force") != 0
        assert snapshot() == before


def test_what_appears_at_out_meanwhile_is_kept(monkeypatch):
    save_file(TENSORS, IN)
    monkeypatch.setattr(Conversion, "advance", lambda *_: write(OUT, "another run's"))
    assert command(IN, OUT, "bf16") == 1
    assert OUT.read_text() == "another run's"


@each_kind
def test_links_and_empty_folders_come_along(kind, capsys):
    save(kind)
    for path in ("shared/vocab.txt", "in/step/notes.txt", "in/.git/HEAD"):
        write(path)
    (IN / "empty").mkdir()
    links = {"tokenizer": "../shared", "latest": "step", "step/up": "..", "broken": "nowhere"}
    for name, text in links.items():
        (IN / name).symlink_to(text)
    assert command(IN, OUT, "bf16") == 0
    assert "no regular files: '.git'" in capsys.readouterr().out
    os.rename("shared", "gone")
    os.rename(IN, "gone too")
    for path in ("tokenizer/vocab.txt", "latest/notes.txt", "step/up/step/notes.txt"):
        assert (OUT / path).read_text() == "text"
    assert (OUT / "empty").is_dir() and os.readlink(OUT / "broken") == "nowhere"
    assert_is_converted(kind)


def test_a_link_to_a_folder_around_the_input_is_refused(refusal):
    save("single")
    (IN / "up").symlink_to("..")
    assert "its link up" in refusal(IN, OUT)


def test_no_old_array_of_an_orbax_checkpoint_is_taken_for_another_file():
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(IN.absolute(), TENSORS)
    assert (IN / "a").is_dir() and command(IN, OUT, "bf16") == 0
    assert not (OUT / "a").exists()
    assert_is_converted("orbax")


@each_kind
def test_permissions_are_kept_and_nothing_is_open_meanwhile(kind, monkeypatch):
    save(kind)
    for path in IN.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    modes = {".env": 0o600, "run.sh": 0o755, "team/a": 0o640, "team": 0o750, "README": 0o644}
    for name, bits in modes.items():
        if name != "team":
            write(IN / name)
        (IN / name).chmod(bits)
    IN.chmod(0o711)
    seen = set()
    monkeypatch.setattr(
        Conversion, "advance", lambda *_: seen.update(map(mode, pathlib.Path().glob("out*")))
    )
    assert command(IN, OUT, "bf16") == 0
    assert seen == {0o700} and mode(OUT) == 0o711
    found = {str(path.relative_to(OUT)): mode(path) for path in OUT.rglob("*")}
    assert {name: found.pop(name) for name in modes} == modes
    assert {bits & 0o077 for bits in found.values()} == {0}


def test_a_private_folder_or_a_private_old_file_keeps_the_new_one_private():
    save("single")
    write(OUT)
    OUT.chmod(0o600)
    assert command(IN / "model.safetensors", OUT, "bf16", "--force") == 0
    assert command(IN, "open.safetensors", "bf16") == 0
    IN.chmod(0o700)
    assert command(IN, "closed.safetensors", "bf16") == 0
    assert [*map(mode, (OUT, "open.safetensors", "closed.safetensors"))] == [0o600, 0o644, 0o600]


@pytest.mark.parametrize("source", ["in/model/model.safetensors", "in/model"])
@pytest.mark.parametrize("private", ["in", "in/model"])
def test_what_leaves_a_private_folder_stays_private(source, private):
    IN.mkdir()
    save("single", IN / "model")
    os.chmod(private, 0o700)
    assert command(source, OUT, "bf16") == 0
    assert mode(OUT) & 0o077 == 0


def test_one_groups_permissions_go_to_no_other(monkeypatch):
    save_file(TENSORS, IN)
    IN.chmod(0o640)
    group = min({*os.getgroups(), 54321} - {IN.stat().st_gid})
    try:
        os.chown(IN, -1, group)
    except OSError:
        pytest.skip("needs a second group")
    assert command(IN, OUT, "bf16") == 0
    assert (mode(OUT), OUT.stat().st_gid) == (0o640, group)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    assert command(IN, "outsider", "bf16") == 0 and mode("outsider") == 0o600
