"""What the tests of the adapters share."""

import jax

from mpjax._jaxpr.control import read


def operations(fn, *args):
    """The name of each operation of `fn`, at any depth."""
    return [node.name for node, _ in read(jax.make_jaxpr(fn)(*args)).walk()]
