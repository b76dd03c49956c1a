"""Input far beyond any real one gets a quick, short refusal, and input at a limit is read."""

import contextlib
import itertools
import re
import time

import pytest

from mpjax import config, get_format, get_policy
from mpjax._modules.globs import Glob

HUGE = 10**5


@contextlib.contextmanager
def quickly():
    """Work that is quadratic in these inputs takes minutes."""
    start = time.thread_time()
    yield
    assert time.thread_time() - start < 3


def refusal(read, value):
    with quickly(), pytest.raises(ValueError) as raised:
        read(value)
    assert len(str(raised.value)) < 1500
    return str(raised.value)


def doubling_list():
    value = []
    for _ in range(60):
        value = [value, value]
    return value


POLICIES = {
    "word": "b" * HUGE,
    "gap": f"bf16{' ' * HUGE}x",
    "gap in a sweep": f"bf16{' ' * 9000}x",
    "options": "bf16/f32" + ",state=int8" * HUGE,
    "escapes": "c=" + "\U000e0001" * 490,
    "keras": {"name": "w" * HUGE},
}


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize(
    "read", [get_policy, *(getattr(config, n) for n in config.__all__ if n.startswith("parse"))]
)
def test_a_huge_argument(read, name):
    if name != "keras" or read is not config.parse_format:
        refusal(read, POLICIES[name])


def test_other_huge_values():
    for value in (doubling_list(), {"config": doubling_list()}, 10**HUGE, b"b" * HUGE):
        assert "is not a precision policy" in refusal(get_policy, value)
    assert "Unknown format" in refusal(get_format, "1" * HUGE)


def test_the_limits_of_a_policy_and_a_rule():
    def spaced(length):
        return "bf16/".ljust(length - 3) + "f32"

    assert get_policy(spaced(500) + " " * HUGE) is get_policy("bf16/f32")
    assert "501 characters, and the limit is 500" in refusal(get_policy, spaced(501))
    assert Glob.compile("a" * 1024).matches(["a" * 1024])
    assert "the limit is 1,024" in refusal(Glob.compile, "[" * HUGE)


@pytest.mark.parametrize("piece", ["*a", "**a", "**/", "**/*a*/", "*?"])
def test_no_glob_takes_exponential_time(piece):
    glob = Glob.compile(piece * 30 + "b")
    with quickly():
        for path in (["a" * 100], ["aa"] * 100):
            assert not glob.matches(path)
            glob.could_match_inside(path)


def test_globs_match_what_plain_backtracking_does():
    meanings = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    words = ["".join(each) for n in range(1, 6) for each in itertools.product("ab/", repeat=n)]
    paths = [word for word in words if all(word.split("/"))]
    for tokens in itertools.product(["a", "b", "/", "*", "**", "?"], repeat=5):
        if all((text := "".join(tokens)).split("/")) and "***" not in text:
            plain = re.sub(r"(?<![^/])\*\*/|\*\*|\*|\?", lambda m: meanings[m[0]], text)
            glob, expected = Glob.compile(text), filter(re.compile(plain).fullmatch, paths)
            assert [path for path in paths if glob.matches([path])] == [*expected], text


def aliases(form, levels=40):
    lines = (f"a{i + 1}: &a{i + 1} {form.replace('@', f'*a{i}')}\n" for i in range(levels))
    return "a0: &a0 {x: 1}\n" + "".join(lines)


CONFIGS = {
    "lists.yaml": (aliases("[@, @]"), "200,000"),
    "mappings.yaml": (aliases("{x: @, y: @}"), "200,000"),
    "merges.yaml": (aliases("{<<: [@, @]}"), "200,000"),
    "pairs.yaml": (aliases("!!pairs [x: @, y: @]"), "200,000"),
    "chain.yaml": (aliases("[@]", 200), "100 levels"),
    "loop.yaml": ("a: &a {<<: *a, b: [*a]}", "inside the value that it names"),
    "flow.yaml": ("a: " + "[" * HUGE + "]" * HUGE, "100 levels"),
    "block.yaml": ("- " * HUGE + "a", "100 levels"),
    "deep.json": ('{"a":' * HUGE + "1" + "}" * HUGE, "100 levels"),
    "edge.json": ('{"a":' * 101 + "1" + "}" * 101, "100 levels"),
    "deep.toml": ("a = " + "[" * HUGE + "]" * HUGE, "100 levels"),
    "dotted.toml": ("a." * HUGE + "a = 1", "100 levels"),
    "quoted.toml": ("[" + '"a" . ' * HUGE + "a]", "100 levels"),
    "many.json": ('{"a": [' + "1," * 2 * HUGE + "1]}", "200,000"),
    "large.toml": ("#" * (4 << 20) + "\n", "4 MiB"),
    "base60.yaml": ("a: 1" + ":1" * HUGE, "line 1.*1,000 digits"),
    "digits.yaml": ("1" * HUGE + "x", "expected keys"),
    "key.json": ('{"K": 1, "K": 2}'.replace("K", "k" * HUGE), "set twice"),
    "key.toml": ("[K]\n[K]".replace("K", "k" * HUGE), "Cannot declare"),
    "tag.yaml": (f"a: !{'t' * HUGE} 1", "line 1"),
    "same.yaml": ("on: 1\nyes: 2", "set twice"),
    **{
        f"tag{i}.yaml": (f"a: 1\nb: {value}", "line 2")
        for i, value in enumerate(
            [
                *("!!bool maybe", "!!int ''", "!!float x", "!!timestamp x", "2024-13-45"),
                *("!!set x", "!!map [a]", "!!int [1]", "!!binary a", "{[a]: 1}", "!own 1", "="),
            ]
        )
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_beyond_a_limit_or_with_a_bad_tag(name, tmp_path):
    text, cause = CONFIGS[name]
    (tmp_path / name).write_text(text)
    assert re.search(f"{name}: .*{cause}", refusal(config.load, tmp_path / name))


def test_large_real_configs_are_read(tmp_path):
    labels = "".join(f"  {i}: label {i}\n" for i in range(22_000))
    (tmp_path / "a.yaml").write_text(f"labels: &all\n{labels}copy: *all\n")
    assert config.load(tmp_path / "a.yaml")["copy"][21_999] == "label 21999"
    (tmp_path / "a.json").write_text('{"a":' * 100 + "1" + "}" * 100)
    assert str(config.load(tmp_path / "a.json")).count("{") == 100


def test_a_merge_of_a_deeper_merge_sets_no_key_twice(tmp_path):
    text = "base: &b {p: 1, q: 1}\nin: {small: &s {<<: *b, p: 2}}\nrun: {<<: *s, 1: a, '1': b}"
    (tmp_path / "a.yaml").write_text(text)
    assert config.load(tmp_path / "a.yaml")["run"] == {"p": 2, "q": 1, 1: "a", "1": "b"}
