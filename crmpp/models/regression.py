"""Log-linear effects and shared gamma frailty."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from crmpp.kernels.base import matmul
from crmpp.measures.reparam import SoftGamma
from crmpp.models.priors import MixturePrior, SurvivalPrior
from crmpp.numerics.arrays import Host, Numeric, pytree, real, static

# Log hazard ratios of 3 for each s.d. of five terms, with 20 events a term, are then shrunk by 0.2 s.e.
WHITE_SCALE = 5.0
LARGEST_LOG_RISK = 300.0  # a wild value of a term means certain death or none, and must not overflow
_FEW_TERMS = 6


@pytree
class Regression:
    """Rows come once for each cause, in blocks. `x` is shaped (1 or causes, terms, rows), and is white.

    The site `beta` is the coefficients times `stretch`, which is chosen to give it a posterior s.d. near 1.
    `root` takes coefficients for one s.d. of each of the user's terms to those of `x`.
    """

    x: Host | None
    cluster: Host | None
    stretch: Numeric
    causes: int = static()
    clusters: int = static()
    root: Host | None

    def linear_predictor(self, beta: Array) -> Array:
        """Shaped (cause, row)."""
        assert self.x is not None
        scaled = beta / self.stretch
        if self.x.shape[1] <= _FEW_TERMS:  # written out, the sum fuses with what follows
            return real(sum(scaled[:, term, None] * self.x[:, term] for term in range(self.x.shape[1])))
        return matmul(scaled, self.x[0]) if len(self.x) == 1 else matmul(scaled[:, None], self.x)[:, 0]

    def coefficient_prior(self, scale: Numeric | None) -> dist.Distribution:
        """The law of the site `beta`: the default, or that with independent coefficients of this scale for each s.d."""
        assert self.x is not None and self.root is not None
        shape = self.causes, self.x.shape[1]
        if scale is None:
            return dist.Normal(0.0, WHITE_SCALE * self.stretch).expand(shape).to_event(2)
        factors = self.root * jnp.broadcast_to(scale * self.stretch, shape)[:, None]
        return dist.MultivariateNormal(scale_tril=factors).to_event(1)

    def sample_log_risk(self, prior: SurvivalPrior | MixturePrior) -> Array | None:
        if self.x is None and self.cluster is None:
            return None
        log_risk = jnp.zeros((self.causes, 1))
        if self.x is not None:
            log_risk += self.linear_predictor(numpyro.sample("beta", self.coefficient_prior(prior.coefficient_scale)))
        if self.cluster is not None:
            log_risk += sample_log_frailty(self.clusters, prior.frailty_scale)[self.cluster]
        return jnp.clip(log_risk.ravel(), -LARGEST_LOG_RISK, LARGEST_LOG_RISK)


def sample_log_frailty(clusters: int, scale: Numeric) -> Array:
    # The size of a half-normal variable is that of a normal one, which has no boundary at 0 to slow the sampler.
    variance = numpyro.deterministic(
        "frailty_variance", (scale * numpyro.sample("frailty_root", dist.Normal())) ** 2 + 1e-10
    )
    soft = SoftGamma(1 / variance)
    draws = numpyro.sample("frailty_base", soft.expand([clusters]).to_event(1))
    return numpyro.deterministic("log_frailty", soft.log_value(draws) + jnp.log(variance))
