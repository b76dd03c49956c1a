"""The models that several tests share. Look here before writing another.

`catalog.py` lists them, with those of the benchmarks and examples, and
`tests/architectures/test_pins.py` pins each one's precisions and saved bytes.
"""
