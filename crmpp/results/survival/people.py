"""The people whom a curve describes, and what to call them."""

from typing import Any, NamedTuple

from crmpp.results.survival.baseline import Baseline
from crmpp.results.survival.population import Effects, Members


class Population(NamedTuple):
    """All that a curve needs to know of the people it describes. `label` says who they are."""

    baseline: Baseline
    effects: Effects
    members: Members
    coords: dict[str, Any]
    label: str

    @property
    def is_mixed(self) -> bool:
        """Whether any curve stands for people of different risks."""
        return self.effects.frailty_variance is not None or len(self.members) > self.members.curve[-1] + 1


def describe(who: dict[str, Any], has_frailty: bool) -> str:
    given = {name for name, value in who.items() if value is not None}
    if given & {"new", "log_risk"}:
        label = "each given row"
    else:
        label = f"average over the {'given rows' if 'over' in given else 'subjects'}"
    if "by" in given:
        label += f", with {who['by'] if isinstance(who['by'], str) else next(iter(who['by']))} set to each value"
    return label + ", frailty averaged out" * has_frailty
