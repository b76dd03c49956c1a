"""Small, whole programs that use mpjax. Run each with `python -m examples.NAME`."""
