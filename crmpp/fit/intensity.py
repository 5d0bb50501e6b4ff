"""`fit_intensity`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from crmpp.fit import lattice as lattices
from crmpp.fit.chosen import fit_chosen, sample_by
from crmpp.fit.common import check_method, flat, labelled, read_settings
from crmpp.fit.covariates import Covariates
from crmpp.fit.priors import needs_kernel, read_kernel, read_prior
from crmpp.frames.pattern import Pattern, read_pattern
from crmpp.infer.chains import Hamiltonian, Run, Settings, run_chains
from crmpp.infer.hamiltonian import Tuning
from crmpp.infer.workers import as_key, key_data
from crmpp.kernels import Kernel
from crmpp.likelihoods.poisson import pad_pattern
from crmpp.measures.measure import Measure
from crmpp.models.intensity import GriddedInputs, PatternInputs, gridded_model, pattern_model
from crmpp.models.mixture import Chosen, Smooth
from crmpp.models.priors import MixturePrior
from crmpp.models.scales import Scales
from crmpp.numerics.arrays import Host, bucket, padded, positive, replaced
from crmpp.observations.checks import require_memory
from crmpp.observations.window import Window, cell_edges, clipped_cells, even_edges
from crmpp.quadrature.subdivision import MOST_ERROR
from crmpp.results.intensity import IntensityFit, total_law
from crmpp.results.mixtures import MixtureDraws, fixed_mixture

TUNING = Tuning(num_warmup=200, path_length=2.5, max_steps=96, target_accept_prob=0.7)
_MANY_POINTS = 20_000  # from here on the chains start far from the posterior, and need longer to find its scales
_TUNING_FOR_MANY = TUNING._replace(num_warmup=300, target_accept_prob=0.8)
_TOTAL_STREAM = 5


@jax.jit(static_argnames="shape")
def _sample_totals(law: Any, key: Host, shape: tuple[int, int]) -> Any:
    return law.sample_rates(as_key(key), shape)


class _Problem:
    def __init__(self, pattern: Pattern, prior: Any, total_shape: float, method: str, settings: Settings) -> None:
        self.pattern, self.prior, self.total_shape = pattern, prior, total_shape
        self.method, self.settings = method, settings
        self.groups = (len(pattern.counts),) if len(pattern.counts) > 1 else ()
        self.covariates: Covariates | None = None
        key = key_data(settings.seed, _TOTAL_STREAM, 1)[0]
        self.totals = np.array(_sample_totals(total_law(pattern, total_shape), key, (settings.chains, settings.draws)))

    def accurately(self, edges: list[Host], centres: Host, sample: Callable[[], IntensityFit]) -> IntensityFit:
        """Sample with the covariates resolved on a grid, and once more if the posterior is not where that was aimed."""
        if not self.pattern.covariates:
            return sample()
        covariates = self.covariates = Covariates(self.pattern, edges, centres, self.prior, self.method == "prior")
        fit = sample()
        if self.method == "prior":
            return fit
        if covariates.record_error(fit) > MOST_ERROR:
            covariates.follow(fit)
            covariates.record_error(again := sample())
            fit = min(fit, again, key=lambda each: each.notes["integration_error"])
        return fit

    def pattern_inputs(self, mixture: Smooth[Scales] | Chosen, window: Window) -> PatternInputs:
        pattern, effects = self.pattern, None
        coordinates = pattern.points if window.dimension > 1 else pattern.points[:, 0]
        size = bucket(int(pattern.counts.max()))
        points = np.stack([pad_pattern(coordinates[pattern.type == code], size) for code in range(len(pattern.counts))])
        if self.covariates is not None:
            nodes = np.flatnonzero(self.covariates.rule.volumes.any(0))
            effects = self.covariates.effects(nodes)
            window = replaced(window, nodes=self.covariates.rule.places[nodes], volumes=effects.volumes[0])
        points = points if self.groups else points[0]
        return PatternInputs(mixture, self.prior, points, window, effects, self.method == "gibbs")

    def gridded_inputs(self, mixture: Smooth[Scales], lattice: lattices.Lattice, volumes: Host) -> GriddedInputs:
        pattern, effects, stencil = self.pattern, None, None
        design, unit = lattices.tabulate(lattice)
        by_type = [pattern.points[pattern.type == code] for code in range(len(pattern.counts))]
        counts = np.reshape([lattices.share_to_nodes(each, lattice.nodes) for each in by_type], (*self.groups, -1))
        if self.covariates is not None:
            places = self.covariates.rule.places
            nodes, extra = np.arange(len(places)), len(places) - len(volumes)
            if extra:
                nodes = padded(nodes, len(volumes) + bucket(extra), -1)
                stencil = lattices.stencil(places[nodes[len(volumes) :]], lattice.nodes)
            effects = self.covariates.effects(nodes, unit)
        return GriddedInputs(mixture, self.prior, design, counts, design.transposed(volumes / unit), effects, stencil)

    def result(
        self, run: Run, kernel: Kernel, measure: Measure, spacing: Host
    ) -> tuple[IntensityFit, list[MixtureDraws]]:
        pattern, types, centre = self.pattern, ["mark"] if self.pattern.types else [], np.zeros(0)
        own, coords = {"total": self.totals if types else self.totals[..., 0]}, {"mark": pattern.types} if types else {}
        if self.covariates is not None:
            coefficients = np.moveaxis(self.covariates.coefficients(run.sites["beta"]), 2, -1)
            own["coefficients"] = coefficients if types else coefficients[..., 0]
            coords["term"], centre = pattern.term_names, self.covariates.centre
        rescale = np.log(flat(self.totals).reshape(-1, *self.groups) / flat(run.sites["_integral"]))
        mixtures = MixtureDraws.of_members(
            kernel, replaced(measure, log_weights=measure.log_weights + rescale[..., None])
        )
        posterior, stats, notes = labelled(
            run, self.settings, own, {"total": types, "coefficients": ["term", *types]}, coords
        )
        notes["total_shape"] = self.total_shape
        return IntensityFit(posterior, stats, notes, pattern, mixtures, centre, spacing), mixtures

    def fit_chosen(self, kernel: Any) -> IntensityFit:
        region, volume = self.pattern.region, np.maximum(self.pattern.counts, 1.0).reshape(self.groups)
        mixture, num_nodes = Chosen(kernel, region.bounds, volume, 8, self.groups), 512 * 2 ** len(region.bounds)
        spacing = np.ptp(region.bounds, axis=1) / 8000 ** (1 / max(len(region.bounds), 1.3))

        def build(run: Run) -> tuple[IntensityFit, list[MixtureDraws]]:
            kernel, measure = flat(run.sites["_mixture"])
            return self.result(run, kernel, measure, spacing)

        def sample() -> IntensityFit:
            inputs = self.pattern_inputs(mixture, Window(region.shape, num_nodes))
            return fit_chosen(pattern_model, inputs, self.method, self.settings, self.events, build)

        edges = even_edges(region.bounds, num_nodes)
        return self.accurately(edges, clipped_cells(edges, region.polygon)[0], sample)

    @property
    def events(self) -> int:
        return max(1, len(self.pattern.points))

    def fit_smooth(self, isotropic: bool | None) -> IntensityFit:
        pattern, settings, method = self.pattern, self.settings, self.method
        lattice = lattices.place_lattice(pattern.region.bounds, int(pattern.counts.max()), isotropic)
        require_memory(
            3 * len(pattern.counts) * sum(lattice.sizes) * settings.chains * settings.draws,
            "The draws",
            "Ask for fewer, or fit the types one at a time.",
        )
        edges = [cell_edges(axis) for axis in lattice.nodes]
        centres, volumes = clipped_cells(edges, pattern.region.polygon)
        scales = lattices.prior_scales(lattice, volumes.sum(), pattern.counts.reshape(self.groups))
        mixture = Smooth(scales, lattice.kernel)

        def build(run: Run) -> IntensityFit:
            kernel, measure = fixed_mixture(lattice.kernel, lattice.locations, flat(run.sites["_mixture"]))
            return self.result(run, kernel, measure, lattice.widths[-1])[0]

        def watch(sites: dict[str, Host]) -> Host:
            return build(Run(sites, {}, {})).monitored()

        def sample() -> IntensityFit:
            if method == "gibbs":
                exact = self.pattern_inputs(mixture, Window(pattern.region.shape, len(volumes)))
                return build(sample_by(method, pattern_model, exact, settings, self.events, watch))
            inputs = self.gridded_inputs(mixture, lattice, volumes)
            if method == "auto":
                tuning = TUNING if len(pattern.points) < _MANY_POINTS else _TUNING_FOR_MANY
                run = run_chains(Hamiltonian(gridded_model, tuning, ("mu", "mu_base")), inputs, settings, watch)
            else:
                run = sample_by(method, gridded_model, inputs, settings, len(pattern.points), watch)
            num_nodes = len(volumes) if self.covariates is None else len(self.covariates.rule.places)
            notes = {"method": "hmc", "num_nodes": num_nodes, "num_cells": sum(lattice.sizes)}
            return build(run._replace(notes=notes | run.notes))

        return self.accurately(edges, centres, sample)


def fit_intensity(
    points: Any,
    window: Any,
    *,
    exposure: Any = 1.0,
    covariates: Mapping[str, Any] | None = None,
    mark: Any = None,
    on_invalid: str = "raise",
    isotropic: bool | None = None,
    kernel: Any = None,
    prior: Any = None,
    total_shape: float = 1.0,
    prior_only: bool = False,
    method: str = "auto",
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    progress: bool = True,
    devices: Sequence[Any] | None = None,
) -> IntensityFit:
    """Fit a Poisson process whose intensity is a mixture of kernels, with Komaki's shrinkage prior on its total.

    The arguments not listed here are those of `fit_hazard`.

    Args:
        points: Coordinates shaped (n,) or (n, d), a frame of them, or a list of such patterns that are replicates. In
            one dimension they may be datetimes. If those have a time zone, plain dates anywhere else are read in it.
        window: A (low, high) pair, a list of such pairs, or a shapely polygon, in the order of the points' columns.
        exposure: How long the pattern, or each replicate, was observed for.
        covariates: For each name, a function of points or an `xarray.DataArray` on a grid, whose dimensions are named
            like the points' columns. A grid of text is a factor. Effects are log-linear.
        isotropic: Whether distance means the same along every axis, so that the default prior's bumps are round. If
            False, they have the window's proportions. By default they are round until one side of the window is ten
            times another, and pass gradually to the window's proportions by a hundred times.
        mark: Each point's type, as an array or a column of `points`. Each type gets its own intensity.
        total_shape: Komaki's |α| - γ. The total is Gamma(N + total_shape, exposure), and values up to 1 are admissible.
        prior_only: Draw the intensity's shape from its prior. The total's prior is improper, so it keeps its posterior.

    Returns:
        Draws of the intensity, with its counts in any region, predictions and plots.

    Example:
        >>> import crmpp
        >>> fit = crmpp.fit_intensity(crmpp.datasets.coal().date, (1851, 1963), progress=False)
        >>> round(float(fit.expected_count().mean()), -1)
        190.0
    """
    settings = read_settings(chains, draws, seed, progress, devices)
    check_method(method, ("auto", "nuts", "gibbs"))
    pattern = read_pattern(points, window, exposure, covariates, mark, on_invalid)
    with jax.enable_x64(True):
        prior, kernel = read_prior(prior, MixturePrior), read_kernel(kernel)
        is_default = kernel is None and not needs_kernel(prior)
        if isotropic not in ((None, True, False) if is_default else (None,)):
            raise ValueError(
                "isotropic is True or False, and goes with the default prior. A kernel has its own widths."
            )
        method = "prior" if prior_only else method
        problem = _Problem(pattern, prior, positive("total_shape", total_shape), method, settings)
        fit = problem.fit_smooth(isotropic) if is_default else problem.fit_chosen(kernel)
    if not prior_only:
        fit.warn_of_problems()
    return fit
