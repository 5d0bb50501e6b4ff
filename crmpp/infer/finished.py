"""Reading a finished `numpyro.infer.MCMC`: its draws, and what its sampler recorded about them."""

from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

from crmpp.infer.chains import Run


def _state_fields(mcmc: MCMC, name: str) -> dict[str, Any]:
    """The last state's fields of that name, at any depth, keyed as `extra_fields` spells them."""
    leaves = jax.tree.leaves_with_path(mcmc.last_state)
    named = ((path, leaf) for path, leaf in leaves if path and getattr(path[-1], "name", None) == name)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in named}


def _only_warmed_up(mcmc: MCMC) -> bool:
    # Setting `post_warmup_state = last_state` to run further looks the same, but for the count of iterations.
    has_sampled = any(np.max(count) > mcmc.num_warmup for count in _state_fields(mcmc, "i").values())
    return mcmc.post_warmup_state is mcmc.last_state and not has_sampled


def read_mcmc(mcmc: MCMC) -> Run:
    """The run's draws, statistics and notes. One that holds no draws from the posterior is refused."""
    if not isinstance(mcmc, MCMC):
        raise TypeError(f"fit_from_mcmc takes the numpyro.infer.MCMC object itself, but got {type(mcmc).__name__}.")
    if getattr(mcmc.sampler, "model", None) is None or mcmc.last_state is None:
        raise ValueError("fit_from_mcmc needs an MCMC that has been run, on a kernel that was given a model.")
    if _only_warmed_up(mcmc):
        raise ValueError("This MCMC has only warmed up, so it holds no posterior draws. Call mcmc.run first.")
    sites = jax.device_get(mcmc.get_samples(group_by_chain=True))
    fields = jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
    stats = {name.rsplit(".", 1)[-1]: values for name, values in fields.items() if isinstance(values, np.ndarray)}
    if np.any(stats.get("overflow", False)):
        raise ValueError("MixtureGibbs ran out of room, so its draws are NaN. Raise max_clusters or max_events.")

    recorded = [values for name, values in fields.items() if name.rsplit(".", 1)[-1] == "diverging"]
    if recorded:  # one for each block of a Gibbs sampler
        stats["diverging"] = np.any(recorded, 0)
    problems, kept_in_state = [], tuple(_state_fields(mcmc, "diverging"))
    if "diverging" not in fields and len(recorded) < len(kept_in_state):
        problems.append(f"the run did not record whether transitions diverged; give it extra_fields={kept_in_state}")

    arrays = jax.tree.leaves((sites, fields))
    chains, draws = arrays[0].shape[:2] if arrays else (mcmc.num_chains, mcmc.num_samples // mcmc.thinning)
    notes = {
        "chains": chains,
        "draws": draws,
        "method": type(mcmc.sampler).__name__,
        "divergences": int(np.sum(stats.get("diverging", 0))),
        "inaccuracies": problems,
    }
    return Run(sites, stats, notes)
