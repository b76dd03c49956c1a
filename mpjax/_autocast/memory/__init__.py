"""Passes that choose what waits in memory, and in which dtype."""
