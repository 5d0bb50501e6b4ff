"""Random designs for survival studies, each with a fixed and known truth."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

FACTORS = {
    "rows": (50, 200, 1000, 5000),
    "effect": (0.5, 1.5, 3.0),  # the largest log hazard ratio for one s.d. of a term
    "coding": ("plain", "year", "square", "skewed"),
    "censoring": (0.0, 0.3, 0.7, 0.95),
    "ties": ("none", "light", "heavy"),
    "entry": (False, True),
    "strata": ("one", "three", "small"),
    "causes": (1, 2),
}
FORMULAS = {"plain": "x", "year": "treated * year", "square": "x + age + I(age**2)", "skewed": "dose"}
_SMALL_STRATUM, _MOST_SMALL_STRATA = 4, 50


@dataclass
class Design:
    """Weibull baselines. Times come in whole periods under heavy ties, and to two digits under light."""

    seed: int
    rows: int
    effect: float
    coding: str
    censoring: float
    ties: str
    entry: bool
    strata: str
    causes: int

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng([seed, 0])
        return cls(seed, **{name: levels[rng.integers(len(levels))] for name, levels in FACTORS.items()})

    def __post_init__(self):
        rng = np.random.default_rng([self.seed, 1])
        self.num_strata = {"one": 1, "three": 3, "small": min(self.rows // _SMALL_STRATUM, _MOST_SMALL_STRATA)}[
            self.strata
        ]
        self.shape, self.levels = rng.choice([0.7, 1.0, 1.8]), rng.normal(0, 0.5, (self.num_strata, self.causes))
        terms = len(self.terms(self._people(rng, 2))[0])
        effects = self.effect * rng.uniform(-1, 1, (terms, self.causes))
        effects[0, 0] = self.effect * rng.choice([-1, 1])
        # The effects are for centred variables, and the truth is what they come to as the data are coded.
        people = self._people(rng, 20_000)
        centred = self.terms(people.assign(year=people.year - 2010, age=people.age - 60))
        log_risks, coded = centred @ (effects / centred.std(0)[:, None]), self.terms(people)
        self.centre = coded.mean(0)
        self.truth = np.linalg.lstsq(coded - self.centre, log_risks - log_risks.mean(0))[0]

        deaths = self._deaths(rng, people)[0]
        self.latest_entry, self.end = np.median(deaths), np.quantile(deaths, min(1 - self.censoring / 2, 0.9))
        self.censoring_scale = (
            np.quantile(deaths / rng.exponential(size=len(deaths)), 1 - self.censoring) if self.censoring else np.inf
        )
        if self.ties == "heavy":
            self.end = np.quantile(deaths, min(1 - self.censoring, 0.9))
            self.step = self.end / rng.integers(4, 11)
        self.latest_entry = min(self.latest_entry, self.censoring_scale, self.end / 2)
        pilot = self.simulate(-1, 20_000)
        self.times = np.unique(np.quantile(pilot.time[pilot.cause > 0], [0.25, 0.5, 0.75], method="lower"))

    def _people(self, rng, size):
        columns = {
            "x": rng.normal(size=size),
            "treated": rng.integers(0, 2, size),
            "year": rng.integers(2000, 2021, size),
            "age": rng.uniform(30, 90, size),
            "dose": rng.lognormal(size=size),
            "stratum": np.arange(size) % self.num_strata,
        }
        return pd.DataFrame(columns)

    def terms(self, people):
        columns = {
            "plain": [people.x],
            "year": [people.treated, people.year, people.treated * people.year],
            "square": [people.x, people.age, people.age**2],
            "skewed": [people.dose],
        }
        return np.column_stack(columns[self.coding]).astype(float)

    def _risks(self, people):
        return np.exp(np.clip((self.terms(people) - self.centre) @ self.truth + self.levels[people.stratum], -300, 300))

    def survival(self, people):
        """Shaped (person, time)."""
        return np.exp(-self._risks(people).sum(1)[:, None] * self.times**self.shape)

    def _deaths(self, rng, people):
        waits = (rng.exponential(size=(len(people), self.causes)) / self._risks(people)) ** (1 / self.shape)
        return waits.min(1), waits.argmin(1) + 1

    def _rounded(self, times):
        if self.ties == "none":
            return times
        with np.errstate(all="ignore"):
            step = self.step if self.ties == "heavy" else 10 ** (np.floor(np.log10(times)) - 1)
            return np.where((times > 0) & np.isfinite(times), np.maximum(np.ceil(times / step - 1e-9), 1) * step, times)

    def simulate(self, replicate, rows=None):
        """A frame with the variables, `entry`, `time` and `cause`, which is 0 for a censored row."""
        rng, rows = np.random.default_rng([self.seed, 3 + replicate]), rows or self.rows
        people = self._people(rng, 4 * rows)
        death, cause = self._deaths(rng, people)
        late = self.entry * (rng.random(len(people)) < 0.5)
        entry = self._rounded(late * rng.uniform(0, self.latest_entry, len(people)))
        end = entry + self.censoring_scale * rng.exponential(size=len(people))
        end = self._rounded(np.full(len(people), self.end) if self.ties == "heavy" else end)
        people = people.assign(entry=entry, time=self._rounded(np.minimum(death, end)), cause=cause * (death <= end))
        seen = people[(death > entry) & (people.time > entry)]
        return seen.iloc[np.argsort(seen.groupby("stratum").cumcount(), kind="stable")[:rows]].reset_index(drop=True)
