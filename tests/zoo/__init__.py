"""The models that several tests share."""
