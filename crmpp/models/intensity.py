"""The programs of `fit_intensity`.

Under Komaki's priors the total is independent of the intensity's shape, and has a gamma posterior. These programs
therefore sample the shape alone: they hold the expected count at the observed one, which leaves Π λ(x) / (∫ λ)^N.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.tree_util import Partial

from crmpp.kernels.base import matmul
from crmpp.kernels.tabulated import Separable
from crmpp.likelihoods.intensity import BinnedEvents
from crmpp.likelihoods.poisson import PoissonProcess
from crmpp.models.mixture import Chosen, Smooth, record_mixture
from crmpp.models.priors import MixturePrior, settle
from crmpp.models.regression import Regression
from crmpp.models.scales import Scales
from crmpp.numerics.arrays import Host, pytree, replaced, static, tiny
from crmpp.observations.window import Window


class Effects(NamedTuple):
    """The white covariates at the nodes of the window's quadrature, and their sums over each type's points.

    `volumes` and `variance` are those of `quadrature.merging.Rule`. The site `beta` is the coefficients less the first
    of `frame`, over the second: chains then start near the posterior, clear of any outlying value's overflow.
    """

    regression: Regression
    at_points: Host
    volumes: Host
    variance: Host
    frame: tuple[Host, Host] | None

    def sample_exposure(self, prior: MixturePrior, groups: tuple[int, ...]) -> Array:
        """Each node's volume times its risk. The points' own risks enter the density here."""
        law = self.regression.coefficient_prior(prior.coefficient_scale)
        if self.frame is None:
            beta = shift = numpyro.sample("beta", law)
        else:
            mean, deviation = self.frame
            shift = deviation * numpyro.sample("beta", _flat(mean.shape))
            beta = mean + shift
            numpyro.factor("_beta_prior", law.log_prob(beta))
        numpyro.factor("_risk_at_points", (beta * self.at_points).sum())
        within_nodes = (shift[:, :, None] * self.variance * shift[:, None]).sum((1, 2)) / 2
        risk = jnp.exp(self.regression.linear_predictor(beta) + within_nodes[:, None])
        return (risk * self.volumes).reshape(*groups, -1)


def _flat(shape: tuple[int, ...]) -> dist.Distribution:
    """No density, but a law for samplers to start from."""
    return dist.Normal().expand(shape).to_event(len(shape)).mask(False)


class GriddedInputs(NamedTuple):
    """`reach` is each cell's kernel integrated over the window.

    The effects' nodes are the grid's, and then any others. The log mixture at those is interpolated as at the points:
    `stencil` has their neighbours on the grid and the share of each.
    """

    mixture: Smooth[Scales]
    prior: Any
    design: Separable
    counts: Host
    reach: Host
    effects: Effects | None
    stencil: tuple[Host, Host] | None


def _at_nodes(inputs: GriddedInputs, weights: Array) -> Array:
    on_grid = inputs.design.mix(weights)
    if inputs.stencil is None:
        return on_grid
    neighbours, shares = inputs.stencil
    between = jnp.exp((jnp.log(on_grid + tiny())[..., neighbours] * shares).sum(-2))
    return jnp.concatenate([on_grid, between], -1)


def gridded_model(inputs: GriddedInputs) -> None:
    prior = settle(inputs.prior, MixturePrior)
    measure, events = inputs.mixture.prior.sample(), inputs.counts.sum(-1)
    record_mixture(inputs.mixture, inputs.mixture.kernel, measure)
    if inputs.effects is None:
        integral = matmul(measure.weights, inputs.reach)
    else:
        exposure = inputs.effects.sample_exposure(prior, measure.batch_shape)
        integral = (_at_nodes(inputs, measure.weights) * exposure).sum(-1)
    numpyro.deterministic("_integral", integral)
    law = BinnedEvents(inputs.design, measure, 0.0, inputs.counts.shape[-1], offset=(events / integral)[..., None])
    numpyro.sample("y", law, obs=inputs.counts)


@pytree
class PatternInputs:
    """`points` has a padded pattern for each type.

    The Gibbs sampler needs `linear`, a likelihood linear in the measure.
    """

    mixture: Smooth[Scales] | Chosen
    prior: Any
    points: Host
    window: Window
    effects: Effects | None
    linear: bool = static()


def _no_risk(points: Array) -> Array:
    """It makes the law integrate by quadrature, whose volumes carry the real risks."""
    return jnp.zeros(())


def pattern_model(inputs: PatternInputs) -> None:
    prior, window, log_risk = settle(inputs.prior, MixturePrior), inputs.window, None
    kernel, measure = inputs.mixture.sample(prior)
    record_mixture(inputs.mixture, kernel, measure)
    if inputs.effects is not None:
        window = replaced(window, volumes=inputs.effects.sample_exposure(prior, measure.batch_shape))
        log_risk = Partial(_no_risk)
    law = PoissonProcess(kernel, measure, window, inputs.points.shape[len(measure.batch_shape)], log_risk=log_risk)
    integral = numpyro.deterministic("_integral", law.exposures(inputs.points, law.pieces))
    events = law.counts(inputs.points).sum(-1)
    if not inputs.linear:
        exposure = jnp.maximum(events, 1) / integral
    else:
        # Integrating the likelihood over a flat log exposure gives the same shape's likelihood.
        exposure = jnp.exp(numpyro.sample("_log_exposure", _flat(measure.batch_shape)))
        numpyro.factor("_no_points", jnp.where(events > 0, 0.0, -(jnp.log(exposure) ** 2)).sum())
    numpyro.sample("y", replaced(law, exposure=exposure * (events > 0) + 1e-100), obs=inputs.points)
