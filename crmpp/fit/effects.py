"""The first stage of `fit_survival`: coefficients, frailties and hyperparameters, with the baseline integrated out."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from jax import Array

from crmpp.infer.chains import Hamiltonian, NoUTurn, Run, Settings, run_chains
from crmpp.infer.hamiltonian import Tuning
from crmpp.infer.independent import BatchedMetropolis
from crmpp.infer.laplace import MOST_DIMENSIONS, Laplace
from crmpp.infer.target import Target
from crmpp.infer.workers import as_key, key_data
from crmpp.models.neutral import NeutralInputs, neutral_model
from crmpp.models.priors import is_program
from crmpp.numerics.arrays import Host, replaced

_SERIES_MARGIN = 6
_QUADRATURE_COST = 30
_TUNING = Tuning(num_warmup=250, path_length=3.5, max_steps=128, target_accept_prob=0.8)


def work_per_draw(inputs: NeutralInputs) -> int:
    by_quadrature = is_program(inputs.prior) or getattr(inputs.prior.levy, "near_gamma", 0) is None
    return len(inputs.data) * (_QUADRATURE_COST if by_quadrature else 1)


def _median_start(inputs: NeutralInputs, key: Array) -> Array:
    """Hyperparameters at their prior medians, and no effects."""
    target = Target(neutral_model, (inputs,))
    medians = target.unflatten(target.prior_median(as_key(key)))
    return target.flatten({name: value * (name != "beta") for name, value in medians.items()})


def starting_point(inputs: NeutralInputs, settings: Settings) -> Host:
    regression, workers = inputs.regression, settings.workers
    if is_program(inputs.prior):
        return workers.map(_median_start, workers.share(inputs), key_data(0, 0, 1), workers.whole(1))[0]
    return np.zeros(0 if regression.x is None else regression.causes * regression.x.shape[1])


def parameters(sites: dict[str, Host]) -> Host:
    """The columns that must converge. The baseline is drawn exactly, so it follows them."""
    read = [values for name, values in sites.items() if name not in ("frailty_root", "frailty_base", "log_frailty")]
    return np.concatenate([values.reshape(*values.shape[:2], -1) for values in read], -1)


def _series_only(inputs: NeutralInputs) -> NeutralInputs | None:
    """The inputs without the quadrature for ties, if those leave so many at risk that it should not be needed."""
    deaths = inputs.data.deaths
    if deaths.tied is None or work_per_draw(inputs) > len(inputs.data):
        return None
    times = deaths.tied.times
    if ((times.count > 0) & (times.survivors < _SERIES_MARGIN * (times.count + 3))).any():
        return None
    return inputs._replace(
        data=replaced(inputs.data, deaths=deaths._replace(tied=replaced(deaths.tied, series_only=True)))
    )


def sample_effects(
    inputs: NeutralInputs,
    start: Host,
    method: str,
    settings: Settings,
    offer: Callable[[NeutralInputs], None] = lambda _: None,
) -> Run:
    """By Metropolis if the Laplace fit allows, by HMC for frailties or very many terms, and otherwise by NUTS.

    `offer` is told of the inputs, already on the devices, before each attempt, so that the next stage can share them.
    """
    has_frailty, frame = inputs.regression.cluster is not None, None

    def by_metropolis(inputs: NeutralInputs, strict: bool) -> tuple[Laplace, Run | None]:
        offer(shared := settings.workers.share(inputs))
        metropolis = BatchedMetropolis(neutral_model, shared, settings, work)
        frame = metropolis.approximate(start)
        return frame, metropolis.run(frame, strict) if method == "auto" else None

    if len(start) <= MOST_DIMENSIONS and not has_frailty:
        work, run = work_per_draw(inputs), None
        if method == "auto" and (quick := _series_only(inputs)):
            with suppress(FloatingPointError, ValueError):  # the series gave out, perhaps on the way to the mode
                run = by_metropolis(quick, strict=True)[1]
        if run is None:
            frame, run = by_metropolis(inputs, strict=False)
        if run is not None:
            return run
    if method == "auto" and frame is None and not is_program(inputs.prior):
        run = run_chains(Hamiltonian(neutral_model, _TUNING), inputs, settings, parameters)
        return run._replace(notes=run.notes | {"method": "hmc"})
    sampler = NoUTurn(neutral_model, 400 if frame is None else 200, 0.8, is_program(inputs.prior) and not has_frailty)
    run = run_chains(sampler, (inputs, frame), settings, parameters)
    return run._replace(notes=run.notes | {"method": "nuts"})
