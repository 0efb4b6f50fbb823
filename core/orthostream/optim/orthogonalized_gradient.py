"""Algorithm 2 of Yu, Mehta, Luedtke and Harchaoui (2025): step with S = ∇θℓ − Γ̂·∇gℓ in place of ∇θℓ.

The nuisance g solves E[m | w] = 0 for a moment m, which is ∇gℓ where g minimises the loss. Γ then multiplies by
γ(w) = E[∂g∇θℓ | w] / E[∂m/∂g | w], which makes S insensitive to errors in g.
"""

from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array


class Derivatives(NamedTuple):
    """Of a loss ℓ(θ, g; z), for q coefficients and k nuisances. The last axis counts rows."""

    gradient: Array  # ∇θℓ: q
    cross: Array  # ∂g∇θℓ: k × q
    moment: Array  # m: k
    moment_by_theta: Array  # ∇θm: k × q
    moment_by_g: Array | None  # ∂m/∂g, or None where it is 1


def gradient(at: Derivatives, gamma: Array) -> Array:
    """S = ∇θℓ − γ·m."""
    return at.gradient - sum(own * moment for own, moment in zip(gamma, at.moment, strict=True))


def jacobian(hessian: Array, at: Derivatives, gamma: Array) -> Array:
    """∇θS for each row, or its sum over the rows where `hessian` is summed."""
    if hessian.shape[-1] < gamma.shape[-1]:
        return hessian - (gamma @ at.moment_by_theta.swapaxes(1, 2)).sum(axis=0)[..., None]
    for own, slope in zip(gamma, at.moment_by_theta, strict=True):
        correction = own[:, None] * slope
        hessian = np.subtract(hessian, correction, out=correction)
    return hessian


class Targets(NamedTuple):
    """Regressing these on the covariates, with this weight, gives Γ̂ and the next ĝ."""

    gamma: Array
    g: Array
    weight: Array | None


def targets(at: Derivatives, g: Array) -> Targets:
    """With the weight ∂m/∂g, one regression is γ's ratio of means and the other is a Newton step from `g`."""
    weight = at.moment_by_g
    if weight is not None:
        weight = np.nan_to_num(weight, posinf=0)
        weight = np.maximum(weight, 1e-4 * weight.mean() + 1e-300)
    divisor = 1.0 if weight is None else weight
    gamma, g = at.cross.reshape(-1, g.shape[-1]) / divisor, g - at.moment / divisor
    return Targets(np.nan_to_num(gamma, posinf=0, neginf=0), np.nan_to_num(g, posinf=0, neginf=0), weight)
