"""`fit_intensity`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from crmpp.fit import lattice as lattices
from crmpp.fit.chosen import fit_chosen, sample_by
from crmpp.fit.common import check_method, flat, labelled, read_settings
from crmpp.fit.priors import needs_kernel, read_kernel, read_prior
from crmpp.frames.design import Design, check_identified
from crmpp.frames.pattern import Pattern, read_pattern
from crmpp.infer.chains import Hamiltonian, Run, Settings, run_chains
from crmpp.infer.hamiltonian import Tuning
from crmpp.infer.workers import as_key, key_data
from crmpp.kernels import Kernel
from crmpp.likelihoods.poisson import pad_pattern
from crmpp.measures.measure import Measure
from crmpp.models.intensity import Effects, GriddedInputs, PatternInputs, gridded_model, pattern_model
from crmpp.models.mixture import Chosen, Smooth
from crmpp.models.priors import MixturePrior
from crmpp.models.regression import Regression
from crmpp.models.scales import Scales
from crmpp.numerics.arrays import Host, bucket, positive, replaced
from crmpp.observations.checks import require_memory
from crmpp.observations.window import Window, clipped_cells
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
    def __init__(self, pattern: Pattern, prior: Any, total_shape: float, settings: Settings) -> None:
        self.pattern, self.prior, self.total_shape, self.settings = pattern, prior, total_shape, settings
        self.groups = (len(pattern.counts),) if len(pattern.counts) > 1 else ()
        self.stretch, self.centre, self.spread = float(np.sqrt(1 + pattern.counts.mean())), np.zeros(0), np.zeros(0)
        key = key_data(settings.seed, _TOTAL_STREAM, 1)[0]
        self.totals = np.array(_sample_totals(total_law(pattern, total_shape), key, (settings.chains, settings.draws)))

    def effects(self, nodes: Host, volumes: Host) -> Effects | None:
        """Covariates are standardised over the window. Nodes outside it have no volume, and get none."""
        pattern, inside = self.pattern, volumes > 0
        if not pattern.covariates:
            return None
        terms, x = pattern.terms(nodes[inside]), np.zeros((len(nodes), len(pattern.covariates)))
        self.centre = np.average(terms, 0, volumes[inside])
        check_identified(
            Design("", {}, list(pattern.covariates), self.centre, terms - self.centre), np.zeros(len(terms), int)
        )
        self.spread = np.sqrt(np.average((terms - self.centre) ** 2, 0, volumes[inside]))
        x[inside] = (terms - self.centre) / self.spread
        at_points = (pattern.terms(pattern.points) - self.centre) / self.spread
        sums = np.array([at_points[pattern.type == code].sum(0) for code in range(len(pattern.counts))])
        return Effects(Regression(x.T[None], None, self.stretch, len(sums), 0), sums)

    def pattern_inputs(self, mixture: Smooth[Scales] | Chosen, method: str, num_nodes: int) -> PatternInputs:
        pattern, window = self.pattern, Window(self.pattern.region.shape, num_nodes)
        coordinates = pattern.points if window.dimension > 1 else pattern.points[:, 0]
        size = bucket(int(pattern.counts.max()))
        padded = np.stack([pad_pattern(coordinates[pattern.type == code], size) for code in range(len(pattern.counts))])
        points = padded if self.groups else padded[0]
        return PatternInputs(
            mixture, self.prior, points, window, self.effects(window.nodes, window.volumes), method == "gibbs"
        )

    def result(
        self, run: Run, kernel: Kernel, measure: Measure, spacing: Host
    ) -> tuple[IntensityFit, list[MixtureDraws]]:
        pattern, types = self.pattern, ["mark"] if self.pattern.types else []
        own, coords = {"total": self.totals if types else self.totals[..., 0]}, {"mark": pattern.types} if types else {}
        if pattern.covariates:
            coefficients = np.moveaxis(run.sites["beta"] / (self.stretch * self.spread), 2, -1)
            own["coefficients"] = coefficients if types else coefficients[..., 0]
            coords["term"] = list(pattern.covariates)
        rescale = np.log(flat(self.totals).reshape(-1, *self.groups) / flat(run.sites["_integral"]))
        mixtures = MixtureDraws.of_members(
            kernel, replaced(measure, log_weights=measure.log_weights + rescale[..., None])
        )
        posterior, stats, notes = labelled(
            run, self.settings, own, {"total": types, "coefficients": ["term", *types]}, coords
        )
        return IntensityFit(
            posterior, stats, notes | {"total_shape": self.total_shape}, pattern, mixtures, self.centre, spacing
        ), mixtures

    def fit_chosen(self, kernel: Any, method: str) -> IntensityFit:
        bounds, volume = self.pattern.region.bounds, np.maximum(self.pattern.counts, 1.0).reshape(self.groups)
        inputs = self.pattern_inputs(Chosen(kernel, bounds, volume, 8, self.groups), method, 512 * 2 ** len(bounds))
        spacing = np.ptp(bounds, axis=1) / 8000 ** (1 / max(len(bounds), 1.3))

        def build(run: Run) -> tuple[IntensityFit, list[MixtureDraws]]:
            kernel, measure = flat(run.sites["_mixture"])
            return self.result(run, kernel, measure, spacing)

        return fit_chosen(pattern_model, inputs, method, self.settings, max(1, len(self.pattern.points)), build)

    def fit_smooth(self, method: str) -> IntensityFit:
        pattern, settings = self.pattern, self.settings
        lattice = lattices.place_lattice(pattern.region.bounds, int(pattern.counts.max()))
        require_memory(
            3 * len(pattern.counts) * sum(lattice.sizes) * settings.chains * settings.draws,
            "The draws",
            "Ask for fewer, or merge types.",
        )
        edges = [np.concatenate([axis[:1], (axis[1:] + axis[:-1]) / 2, axis[-1:]]) for axis in lattice.nodes]
        centroids, volumes = clipped_cells(edges, pattern.region.polygon)
        mixture = Smooth(
            lattices.prior_scales(lattice, volumes.sum(), pattern.counts.reshape(self.groups)), lattice.kernel
        )

        def build(run: Run) -> IntensityFit:
            return self.result(
                run, *fixed_mixture(lattice.kernel, lattice.locations, flat(run.sites["_mixture"])), lattice.widths[-1]
            )[0]

        def watch(sites: dict[str, Host]) -> Host:
            return build(Run(sites, {}, {})).monitored()

        if method == "gibbs":
            return build(
                sample_by(
                    method,
                    pattern_model,
                    self.pattern_inputs(mixture, method, len(volumes)),
                    settings,
                    max(1, len(pattern.points)),
                    watch,
                )
            )
        design, unit = lattices.tabulate(lattice)
        counts = np.array(
            [
                lattices.share_to_nodes(pattern.points[pattern.type == code], lattice.nodes)
                for code in range(len(pattern.counts))
            ]
        )
        inputs = GriddedInputs(
            mixture,
            self.prior,
            design,
            counts.reshape(*self.groups, -1),
            design.transposed(volumes / unit),
            volumes / unit,
            self.effects(centroids, volumes),
        )
        if method == "auto":
            tuning = TUNING if len(pattern.points) < _MANY_POINTS else _TUNING_FOR_MANY
            run = run_chains(Hamiltonian(gridded_model, tuning, ("mu", "mu_base")), inputs, settings, watch)
        else:
            run = sample_by(method, gridded_model, inputs, settings, len(pattern.points), watch)
        return build(
            run._replace(
                notes={"method": "hmc", "num_nodes": len(volumes), "num_cells": sum(lattice.sizes)} | run.notes
            )
        )


def fit_intensity(
    points: Any,
    window: Any,
    *,
    exposure: Any = 1.0,
    covariates: Mapping[str, Any] | None = None,
    mark: Any = None,
    on_invalid: str = "raise",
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
            one dimension they may be datetimes.
        window: A (low, high) pair, a list of such pairs, or a shapely polygon.
        exposure: How long the pattern, or each replicate, was observed for.
        covariates: For each name, a function of points or an `xarray.DataArray` on a grid. Effects are log-linear.
        mark: Each point's type, as an array or a column of `points`. Each type gets its own intensity.
        total_shape: Komaki's |α| - γ. The total is Gamma(N + total_shape, exposure), and values up to 1 are admissible.
        prior_only: Draw the intensity's shape from its prior. The total's prior is improper, so it keeps its posterior.
    """
    settings = read_settings(chains, draws, seed, progress, devices)
    check_method(method, ("auto", "nuts", "gibbs"))
    pattern = read_pattern(points, window, exposure, covariates, mark, on_invalid)
    with jax.enable_x64(True):
        prior, kernel = read_prior(prior, MixturePrior), read_kernel(kernel)
        problem = _Problem(pattern, prior, positive("total_shape", total_shape), settings)
        method = "prior" if prior_only else method
        fit = (
            problem.fit_smooth(method)
            if kernel is None and not needs_kernel(prior)
            else problem.fit_chosen(kernel, method)
        )
    if not prior_only:
        fit.warn_of_problems()
    return fit
