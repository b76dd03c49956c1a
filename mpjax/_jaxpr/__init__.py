"""Reading, rewriting and replaying traced programs: the layer that knows jaxprs."""
