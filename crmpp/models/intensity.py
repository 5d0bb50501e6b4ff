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
from crmpp.numerics.arrays import Host, pytree, replaced, static
from crmpp.observations.window import Window


class Effects(NamedTuple):
    """The covariates at the nodes of the window's quadrature, and their sums over each type's points."""

    regression: Regression
    at_points: Host

    def sample_risk(self, prior: MixturePrior, groups: tuple[int, ...]) -> Array:
        """The risk at each node. The points' own risks enter the density here."""
        beta = numpyro.sample("beta", self.regression.coefficient_prior(prior.coefficient_scale))
        numpyro.factor("risk_at_points", (beta * self.at_points).sum() / self.regression.stretch)
        return jnp.exp(self.regression.linear_predictor(beta)).reshape(*groups, -1)


class GriddedInputs(NamedTuple):
    """`reach` is each cell's kernel integrated over the window, and `volumes` each node's share of the window."""

    mixture: Smooth[Scales]
    prior: Any
    design: Separable
    counts: Host
    reach: Host
    volumes: Host
    effects: Effects | None


def gridded_model(inputs: GriddedInputs) -> None:
    measure, events = inputs.mixture.prior.sample(), inputs.counts.sum(-1)
    record_mixture(inputs.mixture, inputs.mixture.kernel, measure)
    if inputs.effects is None:
        integral = matmul(measure.weights, inputs.reach)
    else:
        integral = matmul(
            inputs.design.mix(measure.weights) * inputs.effects.sample_risk(inputs.prior, measure.batch_shape),
            inputs.volumes,
        )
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
        window = replaced(window, volumes=window.volumes * inputs.effects.sample_risk(prior, measure.batch_shape))
        log_risk = Partial(_no_risk)
    law = PoissonProcess(kernel, measure, window, inputs.points.shape[len(measure.batch_shape)], log_risk=log_risk)
    integral = numpyro.deterministic("_integral", law.exposures(inputs.points, law.pieces))
    events = law.counts(inputs.points).sum(-1)
    if not inputs.linear:
        exposure = jnp.maximum(events, 1) / integral
    else:
        # Integrating the likelihood over a flat log exposure gives the same shape's likelihood.
        flat = dist.Normal().expand(measure.batch_shape).to_event(len(measure.batch_shape)).mask(False)
        exposure = jnp.exp(numpyro.sample("_log_exposure", flat))
        numpyro.factor("_no_points", jnp.where(events > 0, 0.0, -(jnp.log(exposure) ** 2)).sum())
    numpyro.sample("y", replaced(law, exposure=exposure * (events > 0) + 1e-100), obs=inputs.points)
