"""What precision does to a model, module by module."""
