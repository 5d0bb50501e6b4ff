"""The programs of `fit_hazard`."""

from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from crmpp.kernels import Gaussian, Kernel, Product
from crmpp.levy import GammaProcess
from crmpp.likelihoods.intensity import BinnedEvents
from crmpp.likelihoods.mixture_hazard import MixtureHazard, PanelCounts, RowLaw
from crmpp.measures.cells import coarse_cells
from crmpp.measures.measure import Measure
from crmpp.measures.sample import sample_measure
from crmpp.models.curve import Curve
from crmpp.models.priors import MixturePrior, run_program, settle
from crmpp.models.regression import Regression
from crmpp.models.scales import Scales
from crmpp.numerics.arrays import Host, Numeric, Shape, pytree, real, static

DEFAULT_MASS = 6.0
Default = TypeVar("Default", bound=Curve | Scales)


@pytree
class HazardRows:
    """Rows come once for each cause, in blocks, and `group` numbers the pairs of cause and stratum.

    `offset` is a part of the log risk that is known.
    """

    time: Host
    entry: Host
    event: Host
    weights: Host
    group: Host | None
    upper: Host | None = None
    count: Host | None = None
    mark: Host | None = None
    offset: Host | None = None

    @property
    def member(self) -> Host:
        """Each row's group, also where there is only one."""
        return np.zeros(len(self.time), int) if self.group is None else self.group

    @property
    def value(self) -> Array:
        if self.count is not None:
            return jnp.asarray(self.count)
        return real(self.time) if self.mark is None else jnp.column_stack([self.time, self.mark])

    def law(self, kernel: Kernel, measure: Measure, log_risk: Array | None) -> RowLaw:
        shared = {
            "log_risk": sum((part for part in (log_risk, self.offset) if part is not None), 0.0),
            "entry": self.entry,
            "stratum": self.group,
            "weights": self.weights,
        }
        if self.count is not None:
            return PanelCounts(kernel, measure, self.time, **shared)
        return MixtureHazard(kernel, measure, event=self.event, upper=self.upper, **shared)


@pytree
class Chosen:
    """A kernel of the user's choice, with what the defaults of its prior need to know of the data.

    `box` bounds the data along each axis. A mixture at the crude rate would have `volume` as its integral over the box.
    """

    kernel: Any
    box: Host
    volume: Numeric
    num_cells: int | tuple[int, ...] = static()
    groups: Shape = static()

    def default_kernel(self) -> Kernel:
        """Gaussian along each axis, with a width between a twentieth and a third of the data's range."""
        shares = numpyro.sample("relative_width", dist.LogUniform(1 / 20, 1 / 3).expand([len(self.box)]).to_event(1))
        axes = [Gaussian(share * (high - low)) for share, (low, high) in zip(shares, self.box, strict=True)]
        return Product(*axes) if len(axes) > 1 else axes[0]

    def default_base(self, kernel: Kernel) -> dist.Distribution:
        if not isinstance(kernel, Product):
            return kernel.base(self.box[0, 0], self.box[0, 1])
        axes = [factor.base(*ends) for factor, ends in zip(kernel.factors, self.box, strict=True)]
        return dist.Uniform(*(jnp.stack([getattr(axis, end) for axis in axes]) for end in ("low", "high"))).to_event(1)

    def parts(self, prior: MixturePrior) -> tuple[Kernel, dist.Distribution]:
        kernel = self.default_kernel() if self.kernel is None else run_program(self.kernel)
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must come from crmpp.kernels, or be a function that returns one, not {kernel!r}.")
        return kernel, self.default_base(kernel) if prior.base is None else prior.base

    def sample(self, prior: MixturePrior) -> tuple[Kernel, Measure]:
        (kernel, base), levy = self.parts(prior), prior.levy
        if levy is None:
            cells, ends = coarse_cells(base, 256), self.box.T if kernel.event_dim else self.box[0]
            reach = (kernel.integral(ends[0], ends[1], cells.locations, cells.widths) * cells.probs).sum(-1)
            levy = GammaProcess(DEFAULT_MASS ** len(self.box), DEFAULT_MASS ** len(self.box) * reach / self.volume)
        num_cells = None if prior.num_jumps else prior.num_cells or self.num_cells
        with numpyro.plate_stack("group", self.groups):
            return kernel, sample_measure("mu", levy, base, num_cells=num_cells, num_jumps=prior.num_jumps)


class Smooth(NamedTuple, Generic[Default]):
    """The default prior, with its kernel."""

    prior: Default
    kernel: Any

    def sample(self, prior: MixturePrior) -> tuple[Kernel, Measure]:
        return self.kernel, self.prior.sample()


Mixture = TypeVar("Mixture", bound=Smooth[Any] | Chosen)


@pytree
class HazardInputs(Generic[Mixture]):
    rows: HazardRows
    regression: Regression
    prior: Any
    mixture: Mixture


CurveInputs: TypeAlias = HazardInputs[Smooth[Curve]]


def record_mixture(mixture: Smooth[Any] | Chosen, kernel: Kernel, measure: Measure) -> None:
    """The sites from which a fit is made. The default prior's kernel and locations are known already."""
    numpyro.deterministic("_mixture", measure.log_weights if isinstance(mixture, Smooth) else (kernel, measure))


def hazard_model(inputs: HazardInputs[Any]) -> None:
    prior = settle(inputs.prior, MixturePrior)
    kernel, measure = inputs.mixture.sample(prior)
    record_mixture(inputs.mixture, kernel, measure)
    numpyro.sample(
        "y", inputs.rows.law(kernel, measure, inputs.regression.sample_log_risk(prior)), obs=inputs.rows.value
    )


class Intervals(NamedTuple):
    """Events that are known only to lie in a period, as rows that enter when it starts, and their kernel."""

    rows: HazardRows
    kernel: Kernel


@pytree
class Binned:
    """The sufficient statistics of exact and right-censored rows, given their risks. The kernel is `Separable`."""

    mixture: Smooth[Curve]
    counts: Host
    exposure: Host
    intervals: Intervals | None

    def observations(self, measure: Measure) -> dict[str, tuple[dist.Distribution, Numeric]]:
        """Each observed site's law and value."""
        sites = {"y": (BinnedEvents(self.mixture.kernel, measure, self.exposure, self.counts.shape[-1]), self.counts)}
        if self.intervals is None:
            return dict(sites)
        rows, kernel = self.intervals
        return {**sites, "intervals": (rows.law(kernel, measure, None), rows.value)}


def binned_model(inputs: Binned) -> None:
    measure = inputs.mixture.prior.sample()
    record_mixture(inputs.mixture, inputs.mixture.kernel, measure)
    for name, (law, value) in inputs.observations(measure).items():
        numpyro.sample(name, law, obs=value)
