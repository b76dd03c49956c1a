"""Passes that replace a whole computation: attention, heads, experts and frozen matrices."""
