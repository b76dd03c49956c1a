"""The matrices that are not frozen where there is no model to trace, known by name and shape.

Rounding errors in a head go straight into the logits, and those in a router change its choices.
Where there is a trace, the layers that read a matrix decide instead (`_modules/storage.py`).
"""

import collections
import enum
import math
import re
from collections.abc import Mapping

from mpjax._formats.matrix_codes import Shape
from mpjax._policy.non_weights import Name, path_of


class Spared(enum.StrEnum):
    """Why a matrix is not frozen."""

    HEAD = "a head"
    TIED_EMBEDDING = "an embedding that seems to be the head too"
    ROUTER = "a router"
    RATES = "a table of decay rates"


_MATRIX = re.compile(r"kernel|weight|w")
_EMBEDDING = re.compile(r"(?!.*(pos|type|time|patch|rel))(.*emb(ed.*|s)?|wte|shared)")
_HEAD = re.compile(
    r"(.*_)?(head|classifier|logits|unembed(ding)?|readout)(_(\d+|dense|proj))?"
    r"|embed_out|vocab_projector|score"
)
# Inside a block these name other layers.
_HEAD_IF_ALONE = re.compile(r"(output|final)(_(layer|proj|projection|dense))?|proj_out|fc")
_ROUTER = re.compile(r"(.*_)?router(_.*)?")
_GATE = re.compile(r"gate|gating|wg|w_gate")
_MOST_EXPERTS = 1024
_RATES = re.compile(r"a_log|log_a|(.*_)?decays?|time_(first|faaaa)")


def find_spared(shapes: Mapping[Name, Shape]) -> dict[Name, Spared]:
    """Of all a checkpoint's weights, the heads, the tied embeddings, the routers and the rates."""
    layers = {name: _layer(name) for name, shape in shapes.items() if len(shape) > 1}
    sides = {name: tuple(sorted(shapes[name])) for name in layers}
    heads = {name for name, layer in layers.items() if _is_named_as_a_head(layer)}
    tables = {name for name in layers.keys() - heads if _is_table(name, shapes[name])}
    largest = max((math.prod(shapes[name]) for name in tables), default=0)
    embeddings = {name for name in tables if math.prod(shapes[name]) == largest}
    # The only other matrix of an embedding's shape is its head.
    others = collections.Counter(sides[name] for name in layers.keys() - tables)
    untied = {sides[name] for name in embeddings if others[sides[name]] == 1}
    heads |= {name for name in layers.keys() - tables if sides[name] in untied}
    of_heads = {sides[name] for name in heads}
    # An MLP's gate stands beside another matrix of its shape, and a router does not.
    siblings = collections.Counter((layer[:-1], sides[name]) for name, layer in layers.items())

    def reason(name: Name, layer: Name) -> Spared | None:
        if _RATES.fullmatch(path_of(name)[-1].lower() if name else ""):
            return Spared.RATES
        is_gate = _GATE.fullmatch(layer[-1]) and min(shapes[name][-2:]) <= _MOST_EXPERTS
        is_lone_gate = is_gate and siblings[layer[:-1], sides[name]] == 1
        if is_lone_gate or any(map(_ROUTER.fullmatch, layer[-2:])):
            return Spared.ROUTER
        if name in embeddings and sides[name] not in of_heads:
            return Spared.TIED_EMBEDDING
        return Spared.HEAD if name in heads else None

    return {name: why for name, layer in layers.items() if (why := reason(name, layer))}


def _layer(name: Name) -> Name:
    """The path of a matrix's layer, or its own path if it has a name of its own."""
    path = ("", *(word.lower() for word in path_of(name)))
    return path[:-1] if _MATRIX.fullmatch(path[-1]) else path


def _is_named_as_a_head(layer: Name) -> bool:
    in_block = any(re.search(r"\d|layers|blocks|att|mlp", word) for word in layer[:-1])
    # In `classifier.1` or `head.dense` the last word says nothing.
    words = layer[-1:] if in_block else layer[-2:]
    is_alone = not in_block and _HEAD_IF_ALONE.fullmatch(layer[-1]) is not None
    return is_alone or any(map(_HEAD.fullmatch, words))


def _is_table(name: Name, shape: Shape) -> bool:
    """Flax's `embedding` goes by its layer's name too, which tells positions from tokens."""
    *_, layer, last = ("", "", *(word.lower() for word in path_of(name)))
    words = layer if last == "weight" else f"{layer}_{last}" if "emb" in last else last
    return len(shape) == 2 and layer != "wpe" and _EMBEDDING.fullmatch(words) is not None
