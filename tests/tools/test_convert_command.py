import errno
import json
import os
import pickle
import signal
import tracemalloc

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import serialization

from mpjax import Precision
from mpjax._tools.cli import main
from mpjax._tools.weights import command, safetensors_file
from mpjax._tools.weights.conversion import Conversion

WEIGHTS = {
    "kernel": np.array([[1.00390625, 1.01171875, -3.3]] * 3, np.float32),
    "double": np.array([0.1], np.float64),
    "half": np.array([0.1, 2, 3], np.float16),
    "brain": np.array([0.1], jnp.bfloat16),
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 4), np.float32),
    "ids": np.array([2**40, 1], np.int64),
    "mask": np.array([True, False, True]),
}
CODECS = {
    "safetensors": (safetensors.numpy.save, safetensors.numpy.load_file),
    "msgpack": (
        serialization.msgpack_serialize,
        lambda path: serialization.msgpack_restore(path.read_bytes()),
    ),
}
each_kind = pytest.mark.parametrize("kind", CODECS)


class Folder:
    """Runs `mpjax convert`, and checks what must hold after every run."""

    def __init__(self, path, capsys):
        self.path, self.capsys = path, capsys
        self.source, self.target = path / "in.weights", path / "out.weights"

    def convert(self, data, *options):
        self.source.write_bytes(data)
        before = self.contents()
        paths = str(self.source), str(self.target)
        status = main(["convert", *paths, "--force", "--precision", *options])
        self.out, self.err = self.capsys.readouterr()
        after = self.contents()
        if status == 0:
            before[self.target] = after[self.target]
        else:
            assert self.err.count("\n") == 1 and self.out == ""
        assert after == before
        return status

    def contents(self):
        return {file: file.read_bytes() for file in self.path.iterdir() if file.is_file()}

    def round_trip(self, kind, tree, *options):
        save, load = CODECS[kind]
        assert self.convert(save(tree), *options) == 0, self.err
        return load(self.target)

    def refusal(self, data, *options):
        assert self.convert(data, *(options or ["f16"])) == 1
        return self.err


@pytest.fixture
def folder(tmp_path, capsys):
    return Folder(tmp_path, capsys)


def raw_safetensors(header, data=b""):
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@each_kind
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16", jnp.bfloat16), ("f32/f16", np.float16), ("16-mixed", np.float32), ("f64", float)],
)
def test_floats_take_the_storage_dtype_and_all_else_is_kept(folder, kind, precision, dtype):
    result = folder.round_trip(kind, WEIGHTS, precision)
    assert result.keys() == WEIGHTS.keys()
    for name, before in WEIGHTS.items():
        is_kept = name in ("ids", "mask") or (name == "scalar" and np.dtype(dtype).itemsize == 2)
        expected = before if is_kept else before.astype(dtype)
        np.testing.assert_array_equal(result[name], expected, strict=True)
    assert f"of 8 tensors to {np.dtype(dtype)}" in folder.out


def test_safetensors_keeps_metadata_fp8_and_alignment(folder):
    header = {
        "__metadata__": {"format": "pt", "note": "caf\u00e9"},
        "q": entry([3], 0, 3, "F8_E4M3"),
        "w": entry([1], 3, 7),
        "n": entry([1], 7, 15, "I64"),
    }
    data = b"abc" + np.float32(1.5).tobytes() + np.int64(7).tobytes()
    assert folder.convert(raw_safetensors(header, data), "f16") == 0
    with safetensors.safe_open(folder.target, "numpy") as file:
        assert file.metadata() == header["__metadata__"]
    written = folder.target.read_bytes()
    assert written.endswith(np.int64(7).tobytes() + np.float16(1.5).tobytes() + b"abc")
    assert (len(written) - 13) % 8 == 0


def test_safetensors_streams_in_less_memory_than_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "PIECE_BYTES", 1 << 15)
    weight = np.arange(1 << 19, dtype=np.float32) % 1021
    source, target = tmp_path / "in", tmp_path / "out"
    safetensors.numpy.save_file({"w": weight}, source)
    tracemalloc.start()
    safetensors_file.rewrite(source, target, Conversion(Precision.FP16))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 8
    np.testing.assert_array_equal(safetensors.numpy.load_file(target)["w"], weight)


def test_no_header_length_is_mistaken_for_another_kind_of_file(folder):
    for length in (0x80, 0x88, 0xDE, 0x0280, 0x8B1F):
        header = json.dumps({"w": entry([1], 0, 4)}).encode().ljust(length)
        assert folder.convert(length.to_bytes(8, "little") + header + bytes(4), "f16") == 0


def test_msgpack_keeps_its_structure_and_chunked_arrays(folder, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    tree = {"a": {"big": np.arange(30.0).reshape(5, 6)}, "none": {}, "lr": 0.1, "l": [np.ones(1)]}
    result = folder.round_trip("msgpack", tree, "f16")
    assert jax.tree.structure(result) == jax.tree.structure(tree) and result["lr"] == 0.1
    np.testing.assert_array_equal(result["a"]["big"], tree["a"]["big"].astype("f2"), strict=True)
    assert result["l"][0].dtype == np.float16


X = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("kind", "tree", "sizes"),
    [
        ("msgpack", {"cache": X, "params": {"mean": X, "var": X}}, [4, 2, 2]),
        ("msgpack", {"a": {"batch_stats": X, "params": X}, "opt_state": {"params": X}}, [4, 2, 4]),
        ("msgpack", {"bn": {"mean": X, "scale": X, "var": X}, "vae": {"mean": X}}, [4, 2, 4, 2]),
        ("safetensors", {"bn.running_var": X, "bn.weight": X}, [4, 2]),
    ],
)
def test_state_stays_wide_unless_asked_for(folder, kind, tree, sizes):
    assert [x.itemsize for x in jax.tree.leaves(folder.round_trip(kind, tree, "f16"))] == sizes
    assert "--all" in folder.out
    assert {x.itemsize for x in jax.tree.leaves(folder.round_trip(kind, tree, "f16", "--all"))} == {
        2
    }


@each_kind
def test_a_value_beyond_the_range_is_refused_and_keep_is_the_way_out(folder, kind):
    tree = {"a": X, "z\nz": np.array([1, -70000], np.float32)}
    folder.target.write_bytes(b"an older result")
    message = folder.refusal(CODECS[kind][0](tree))
    assert f"{folder.source}: 'z\\nz' holds a value of size 70000" in message and "65504" in message
    result = folder.round_trip(kind, tree, "f16", "--keep", "z*")
    assert (result["a"].dtype, result["z\nz"][1]) == (np.float16, -70000)
    assert "'y*' matches no tensor" in folder.refusal(CODECS[kind][0](tree), "f16", "--keep=y*")


@pytest.mark.parametrize(
    ("value", "precision"),
    [
        (np.float32(65520), "f16"),
        (np.finfo("f4").min, "bf16"),
        (np.array(1e5, jnp.bfloat16), "f16"),
    ],
)
def test_overflow_at_each_edge(folder, value, precision):
    assert "beyond" in folder.refusal(safetensors.numpy.save({"w": np.array([value])}), precision)


@each_kind
def test_underflow_and_values_that_were_not_finite_are_counted(folder, kind):
    tree = {"w": np.array([0, 1e-9, 65519, -np.inf, np.nan], np.float32)}
    result = folder.round_trip(kind, tree, "f16")
    np.testing.assert_array_equal(result["w"], [0, 0, 65504, -np.inf, np.nan])
    assert "now zero: 1." in folder.out and "still are: 2." in folder.out


@each_kind
def test_a_file_cut_anywhere_is_refused(folder, kind):
    data = CODECS[kind][0]({"w": WEIGHTS["kernel"]})
    folder.source = folder.source.with_suffix(f".{kind}")
    for length in range(1, len(data), 3):
        assert f"{folder.source}: it is truncated" in folder.refusal(data[:length])


@each_kind
def test_a_damaged_byte_gives_a_readable_file_or_one_line(folder, kind):
    save, load = CODECS[kind]
    data, rng = save({"w": X, "n": WEIGHTS["ids"]}), np.random.default_rng(0)
    for position in range(0, len(data), 2):
        damaged = data[:position] + rng.bytes(1) + data[position + 1 :]
        if folder.convert(damaged, "bf16") == 0:
            load(folder.target)


def flax_array(shape, dtype, data):
    return msgpack.packb({"w": msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))})


BAD_FILES = {
    "it is empty": b"",
    "neither a safetensors nor": b"<!DOCTYPE html><html>Not found</html>",
    "nor a Flax msgpack": b"\x89PNG\r\n\x1a\n" + bytes(64),
    "a zip archive": b"PK\x03\x04" + bytes(64),
    "a pickle": pickle.dumps({"w": [1.0]}),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "header too large": (2**63).to_bytes(8, "little") + b"{}",
    "invalid UTF-8": (4).to_bytes(8, "little") + b"{\xff\xfe}",
    "invalid JSON": (13).to_bytes(8, "little") + b'{"w":1,"w":2}',
    "overflow": raw_safetensors({"w": entry([2**40, 2**40], 0, 4)}, bytes(4)),
    "truncated": raw_safetensors({"w": entry([2**40], 0, 2**42)}),
    "-1": raw_safetensors({"w": entry([-1, -1], 0, 4)}, bytes(4)),
    "F24": raw_safetensors({"w": entry([1], 0, 3, "F24")}, bytes(3)),
    "invalid offset": raw_safetensors({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}, bytes(4)),
    "not fully covered": raw_safetensors({"w": entry([1], 0, 4)}, bytes(5)),
    "holds no Flax arrays": msgpack.packb({"a": 1}),
    "claims sizes beyond": b"\x81\xa1w\xdd\xff\xff\xff\xff" + bytes(8),
    "damaged": flax_array([2**40], "float32", bytes(4)),
    "damaged, or not": flax_array([1], ",loat32", bytes(4)),
    "not a Flax msgpack": flax_array([1], "float24", bytes(3)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(folder, cause):
    message = folder.refusal(BAD_FILES[cause])
    assert message.startswith(f"mpjax: {folder.source}: ") and cause in message


GOOD = safetensors.numpy.save({"a": X, "b": X})


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_is_never_the_output(folder, link):
    folder.source.touch()
    if link:
        link(folder.source, folder.target)
    else:
        folder.target = folder.source
    assert "never overwritten" in folder.refusal(GOOD)


@pytest.mark.parametrize(
    ("name", "cause"),
    [(".", "not a regular file"), ("no/out", "No such file")],
)
def test_a_bad_output_path_is_named(folder, name, cause):
    folder.target = folder.path / name
    assert f"{folder.target}: " in folder.refusal(GOOD) and cause in folder.err


def test_a_full_disk_leaves_the_old_output(folder, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    folder.target.write_bytes(b"an older result")
    assert folder.refusal(GOOD) == f"mpjax: {folder.target}: No space left on device\n"


def test_being_terminated_leaves_nothing(folder, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)

    def deliver_sigterm(*args):
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr(Conversion, "cast", deliver_sigterm)
    assert folder.convert(GOOD, "f16") == 130
    assert signal.getsignal(signal.SIGTERM) is before


def test_progress_shows_in_a_log_and_on_a_terminal(folder, monkeypatch):
    monkeypatch.setattr(command, "LOG_INTERVAL_SECONDS", 0)
    assert folder.convert(GOOD, "f16") == 0
    assert "Converting: 4 bytes of 8 bytes" in folder.out
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert folder.convert(GOOD, "f16") == 0
    assert "8/8 bytes" in folder.err
