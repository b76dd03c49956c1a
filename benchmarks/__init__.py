"""Benchmarks of mpjax against f32, hand-tuned Flax and jmp. Run each with `python -m`."""
