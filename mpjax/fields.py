"""Field roles, and a preset of them for machine-learned force fields."""

from mpjax._policy.roles import Field, Fields

__all__ = ["ATOMISTIC", "Field", "Fields"]

ATOMISTIC = Fields(
    N=Field(index=True),
    N_pair=Field(index=True),
    idx_i=Field(index=True),
    idx_j=Field(index=True),
    Za=Field(integer=True, per_atom=True),
    Ra=Field(differentiated=True, per_atom=True, rank=1),
    E=Field(target=True),
    Q=Field(target=True, whole=True),
    S=Field(target=True, whole=True),
    Qa=Field(target=True, per_atom=True),
    Fa=Field(target=True, gradient=True, per_atom=True, rank=1),
    M2=Field(target=True, rank=1),
    M2a=Field(target=True, per_atom=True, rank=1),
)
"""Counts and pair indices (`N`, `N_pair`, `idx_i`, `idx_j`), atomic numbers (`Za`), positions
(`Ra`), energy (`E`), charges (`Q`, `Qa`), spin (`S`), forces (`Fa`) and dipoles (`M2`, `M2a`)."""
