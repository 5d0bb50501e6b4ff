"""The gamma-Poisson process: its posterior and predictive, for a finite scale, the improper limit, and shrinkage."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from crmpp.levy import GammaProcess
from crmpp.likelihoods.placement import padded_points
from crmpp.likelihoods.poisson import finish_pattern
from crmpp.measures.cells import Cells, cut, is_discrete
from crmpp.measures.measure import Measure, joined
from crmpp.measures.sample import sample_measure
from crmpp.numerics.arrays import Numeric, Shape, checked, counted, is_traced, positive, real, replaced
from crmpp.numerics.distribution import WholeSampleLaw
from crmpp.numerics.gamma import log_gamma
from crmpp.numerics.laws import quietly
from crmpp.numerics.loops import open_uniform
from crmpp.numerics.special import log_rising
from crmpp.shrinkage.poisson import ShrinkagePrior, log_total_probability, total_shape


def _rows(points: Numeric, base: dist.Distribution) -> Array:
    """Points with their coordinates along a last axis."""
    return real(points) if base.event_dim else real(points)[..., None]


class NegativeBinomialProcess(WholeSampleLaw):
    """A Poisson pattern in `exposure` whose intensity is a gamma process with base measure mass · base + Σ δ_atoms.

    The count is negative binomial, and the points follow a Pólya urn. A `gamma` other than 0 lowers the shape of the
    total by that much, as the shrinkage prior does. A value has `max_points` rows, of which the unused ones are NaN; a
    draw with too many points is all inf. `log_prob` takes a new place by its density, and a repeat by its probability.
    """

    pytree_data_fields = ("mass", "base", "rate", "exposure", "atoms", "total_shape")

    def __init__(
        self,
        mass: Numeric,
        base: dist.Distribution,
        rate: Numeric,
        max_points: int,
        *,
        exposure: Numeric = 1.0,
        atoms: Numeric | None = None,
        gamma: Numeric = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        if base.batch_shape or base.event_dim > 1 or is_discrete(base):
            raise ValueError("base must be one continuous distribution. For a discrete one, use PoissonPredictive.")
        self.mass = positive("mass", mass)
        self.base = base
        self.rate = positive("rate", rate)
        self.exposure = positive("exposure", exposure)
        self.atoms = (
            np.zeros((0, *base.event_shape)) if atoms is None else checked("atoms", atoms, lambda x: x == x, "real")
        )
        self.total_shape = total_shape(self.mass, gamma, len(self.atoms))
        super().__init__(
            self.batch_shape, (counted("max_points", max_points), *base.event_shape), validate_args=validate_args
        )

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(*map(jnp.shape, (self.total_shape, self.rate, self.exposure)))

    @property
    def support(self) -> Any:
        return padded_points(self.event_dim)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        keys, shape = jax.random.split(key, 4), (*sample_shape, *self.batch_shape)
        known, size = len(self.atoms), self.event_shape[0]
        count = jax.random.poisson(
            keys[0], jnp.exp(log_gamma(keys[1], self.total_shape, shape)) * self.exposure / self.rate
        )
        # Point i copies an atom or an earlier point, each with weight 1, or is new with weight `mass`.
        own = known + jnp.arange(size)
        pick = open_uniform(keys[2], (*shape, size)) * (own + real(self.mass)[..., None])
        source = jnp.concatenate(
            [jnp.broadcast_to(jnp.arange(known), (*shape, known)), jnp.minimum(pick, own).astype(own.dtype)], -1
        )
        source = jax.lax.fori_loop(0, size.bit_length(), lambda _, s: jnp.take_along_axis(s, s, -1), source)
        atoms, fresh = _rows(self.atoms, self.base), _rows(self.base.sample(keys[3], (*shape, size)), self.base)
        places = jnp.concatenate([jnp.broadcast_to(atoms, (*shape, *atoms.shape)), fresh], -2)
        points = jnp.take_along_axis(places, source[..., known:, None], -2)
        return finish_pattern(points.reshape(self.shape(sample_shape)), count, self.event_dim)

    def log_prob(self, value: Array) -> Array:
        rows, base = _rows(value, self.base), quietly(self.base)
        present = ~jnp.isnan(rows).all(-1)
        repeats = jnp.vectorize(self._earlier_copies, signature="(n,d)->(n)")(rows)
        safe = jnp.where(
            present[..., None],
            rows,
            _rows(self.base.support.feasible_like(jnp.zeros(self.base.event_shape)), self.base),
        )
        log_base = jnp.where(base.support(safe), base.log_prob(safe), -jnp.inf)
        log_new = jnp.log(real(self.mass))[..., None] + (log_base if base.event_dim else log_base.sum(-1))
        urn = jnp.where(present, jnp.where(repeats > 0, jnp.log(jnp.maximum(repeats, 1)), log_new), 0.0).sum(-1)
        total = real(present.sum(-1))
        log_prob = (
            urn
            - log_rising(self.mass + len(self.atoms), total)
            + log_total_probability(total, self.total_shape, self.rate, self.exposure)
        )
        return jnp.where(jnp.isinf(rows).all((-2, -1)), jnp.nan, log_prob)

    def _earlier_copies(self, rows: Array) -> Array:
        """How many atoms and earlier points each point coincides with."""
        places = jnp.concatenate([_rows(self.atoms, self.base), rows])
        order, index = jnp.lexsort(places.T), jnp.arange(len(places))
        starts = jnp.any(places[order] != jnp.roll(places[order], 1, 0), -1)
        return real(jnp.zeros_like(index).at[order].set(index - jax.lax.cummax(jnp.where(starts, index, 0))))[
            len(self.atoms) :
        ]


class GammaPoissonPosterior:
    """The intensity given `points` in `exposure`, under a gamma process prior with base measure mass · base.

    `scale` is Komaki's β, and inf gives the improper limit λ^(α-1). `gamma` divides that prior by |λ|^γ; the shrinkage
    choice is mass - 1, and mass - 1 ≤ γ < mass is admissible. The total is Gamma(mass - γ + N, exposure + 1 / scale).
    """

    def __init__(
        self,
        points: Numeric,
        mass: float,
        base: dist.Distribution,
        exposure: float = 1.0,
        scale: float = np.inf,
        gamma: float = 0.0,
    ) -> None:
        self.points = checked("points", points, lambda x: x == x, "real")
        self.points = self.points.reshape(-1, *base.event_shape) if np.ndim(self.points) else np.atleast_1d(self.points)
        if not is_traced(self.points) and not np.all(base.support(self.points)):
            raise ValueError("Some points lie outside the support of base.")
        if not scale > 0:
            raise ValueError(f"scale must be positive or inf, but got {scale}.")
        self.mass, self.base, self.gamma = positive("mass", mass), base, gamma
        self.rate = positive("exposure", exposure) + 1 / scale
        self.total = dist.Gamma(total_shape(self.mass, gamma, len(self.points)), self.rate)

    def moments(self, base_probability: Numeric, count: Numeric) -> tuple[Array, Array]:
        """The mean and variance of λ(B), for a set B with that base probability and that many of the points."""
        inside, whole = self.mass * real(base_probability) + count, self.mass + len(self.points)
        mean = self.total.mean * inside / whole
        return mean, (self.total.variance + self.total.mean**2) * inside * (inside + 1) / (
            whole * (whole + 1)
        ) - mean**2

    def sample(self, key: Array, sample_shape: Shape = (), num_cells: int = 64) -> Measure:
        """Exact draws of the measure of `num_cells` cells along each axis, and of an atom at each point."""
        keys, cells, event_dim = jax.random.split(key, 3), cut(self.base, num_cells), self.base.event_dim
        spread = log_gamma(keys[0], self.mass * real(cells.probs), (*sample_shape, *np.shape(cells.probs)))
        atoms = log_gamma(keys[1], 1.0, (*sample_shape, len(self.points)))
        both = joined(
            Measure(cells.locations, spread, cells.widths, event_dim), Measure(self.points, atoms, 0.0, event_dim)
        )
        log_total = log_gamma(keys[2], self.total.concentration, sample_shape) - jnp.log(self.rate)
        return replaced(both, log_weights=jax.nn.log_softmax(both.log_weights) + log_total[..., None])

    def predictive(self, future_exposure: float, max_points: int) -> NegativeBinomialProcess:
        """The law of the pattern in a further exposure."""
        options = {"exposure": future_exposure, "atoms": self.points, "gamma": self.gamma}
        return NegativeBinomialProcess(self.mass, self.base, self.rate, max_points, **options)


def sample_shrinkage_measure(
    name: str, mass: float, base: dist.Distribution | Cells, gamma: float | None = None, **sizes: Any
) -> Measure:
    """Draw a measure under the improper prior μ^(α-1) / |μ|^γ, with α = mass · base, in a NumPyro program.

    γ is mass - 1 by default, and must be below mass. The site `{name}_total` is |μ|, and `{name}_shares` the gamma
    process that is normalised to share it out; `sizes` is `num_cells` or `num_jumps`, as for `sample_measure`.
    """
    prior = ShrinkagePrior(
        real(mass)[..., None] if is_traced(mass) else np.array([mass]), mass - 1 if gamma is None else gamma
    )
    total = numpyro.sample(f"{name}_total", prior)
    shares = sample_measure(f"{name}_shares", GammaProcess(mass), base, **sizes)
    return replaced(shares, log_weights=jax.nn.log_softmax(shares.log_weights) + jnp.log(total), name=None)
