"""Completely random measures as sites of a NumPyro program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from crmpp.levy import Levy
from crmpp.levy.local import LocalLevy, levy_at
from crmpp.levy.numeric import size_exponent
from crmpp.measures.cells import Cells, coarse_cells, cut, grid_of, is_discrete
from crmpp.measures.jumps import with_last_axis
from crmpp.measures.measure import Measure, joined
from crmpp.measures.reparam import sample_log_arrivals, sample_log_totals
from crmpp.numerics.arrays import Numeric, Shape, counted, real, replaced

REMAINDER_CELLS = 32
MEASURE_SITES = ("", "_base", "_rest", "_locations", "_log_weights", "_widths")  # the suffixes that any sampler adds


@dataclass(frozen=True)
class MeasureSite:
    """One call of `sample_measure`."""

    name: str
    levy: LocalLevy
    base: dist.Distribution | Cells
    num_cells: int | tuple[int, ...] | None
    num_jumps: int | None

    @property
    def event_dim(self) -> int:
        if isinstance(self.base, Cells):
            return jnp.ndim(self.base.locations) - 1
        return self.base.event_dim

    @property
    def is_diffuse(self) -> bool:
        return not isinstance(self.base, Cells) and not is_discrete(self.base)

    def cells(self) -> Cells:
        return self.base if isinstance(self.base, Cells) else cut(self.base, self.num_cells)

    def levy_along(self, locations: Numeric) -> Levy:
        """The intensity at each of `locations`, with a last batch axis that runs over them."""
        local = levy_at(self.levy, jnp.asarray(locations))
        return local if callable(self.levy) else with_last_axis(local)


Interceptor = Callable[[MeasureSite], Measure]
_interceptor: ContextVar[Interceptor | None] = ContextVar("crmpp_interceptor", default=None)


@contextmanager
def intercept_measures(interceptor: Interceptor) -> Iterator[None]:
    """Within the block, `sample_measure` returns what `interceptor` makes of its arguments."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def _site_shape(site: MeasureSite, levy: Levy, size: int) -> Shape:
    base = () if isinstance(site.base, Cells) else site.base.batch_shape
    return jnp.broadcast_shapes(levy.batch_shape, (*base, size))


def _sample_cells(site: MeasureSite) -> Measure:
    cells = site.cells()
    levy = site.levy_along(cells.locations).scale(cells.probs)
    log_weights = sample_log_totals(site.name, levy, _site_shape(site, levy, 1), increments=False)
    measure = Measure(cells.locations, numpyro.deterministic(site.name, log_weights), cells.widths, site.event_dim)
    return replaced(measure, grid=grid_of(site.base, site.num_cells))


def _sample_atoms(site: MeasureSite) -> Measure:
    base, size = site.base, counted("num_jumps", site.num_jumps)
    if isinstance(base, Cells):
        raise ValueError("Cells have fixed locations, so leave num_jumps out.")
    cells = coarse_cells(base, REMAINDER_CELLS)
    cell_levy = site.levy_along(cells.locations)
    shape = (*_site_shape(site, cell_levy, 1)[:-1], size)
    locations = numpyro.sample(f"{site.name}_locations", Repeated(base.expand(shape[:-1]), size))
    # Each jump inverts the tail at its own location, which is exact even where the intensity depends on location.
    levy, log_xi = site.levy_along(locations), sample_log_arrivals(site.name, shape)
    atoms = Measure(
        locations, levy.log_jump(numpyro.deterministic(site.name, levy.inverse_log_tail(log_xi))), 0.0, site.event_dim
    )
    log_mean, _ = cell_levy.log_moments_below(cell_levy.inverse_log_tail(log_xi[..., -1:]))
    return joined(atoms, Measure(cells.locations, log_mean + jnp.log(real(cells.probs)), cells.widths, site.event_dim))


class Repeated(dist.Distribution):
    """Independent draws from `base` along a new first event axis."""

    pytree_data_fields = ("base",)

    def __init__(self, base: dist.Distribution, size: int) -> None:
        self.base = base
        super().__init__(base.batch_shape, (size, *base.event_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        lined_up = jax.tree.map(
            lambda bound: jnp.expand_dims(bound, -self.event_dim) if jnp.ndim(bound) >= self.event_dim else bound,
            self.base.support,
        )
        return constraints.independent(lined_up, 1)

    @property
    def has_rsample(self) -> bool:
        return bool(self.base.has_rsample)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return jnp.moveaxis(self.base.sample(key, (self.event_shape[0], *sample_shape)), 0, -self.event_dim)

    def log_prob(self, value: Array) -> Array:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, self.shape()))
        return self.base.log_prob(jnp.moveaxis(value, -self.event_dim, 0)).sum(0)


def realise(site: MeasureSite) -> Measure:
    return _sample_cells(site) if site.num_jumps is None else _sample_atoms(site)


def sample_measure(
    name: str,
    levy: LocalLevy,
    base: dist.Distribution | Cells,
    *,
    num_cells: int | tuple[int, ...] | None = None,
    num_jumps: int | None = None,
) -> Measure:
    """Draw the measure Σ v δ_y with intensity levy(dv) base(dy), non-centred as `LevyReparam` does it.

    Args:
        name: The site that records the cells' log weights, or the jumps as x. The latent sites start with `{name}_`.
        levy: An intensity, or a function that gives a batch of them for an array of locations.
        base: A distribution of locations, or `Cells` of your own. A discrete base needs neither size.
        num_cells: Represent the measure by its totals in this many equally likely cells along each axis.
        num_jumps: Represent it by this many atoms, plus the mean of the rest spread over cells.
    """
    site = MeasureSite(name, levy, base, num_cells, num_jumps)
    if not isinstance(base, dist.Distribution | Cells):
        raise TypeError(f"base must be a NumPyro distribution or Cells, but got {base!r}.")
    given = (num_cells is not None) + (num_jumps is not None)
    if given == 2 or (given == 0 and site.is_diffuse):
        raise ValueError("Give exactly one of num_cells and num_jumps. Cells are faster; try num_cells=64.")
    return replaced((_interceptor.get() or realise)(site), name=name)


def log_laplace_functional(
    levy: LocalLevy, base: dist.Distribution, function: Callable[[Array], Numeric], num_cells: int = 4096
) -> Array:
    """log E exp(-∫ function dμ) = -∬ (1 - e^(-v function(y))) levy(dv) base(dy), which is equation (1).

    The outer integral is exact for a discrete base, and otherwise a midpoint rule on about `num_cells` cells.
    """
    cells = coarse_cells(base, num_cells)
    local = MeasureSite("", levy, base, None, None).levy_along(cells.locations)
    return -(size_exponent(local, function(jnp.asarray(cells.locations))) * cells.probs).sum(-1)
