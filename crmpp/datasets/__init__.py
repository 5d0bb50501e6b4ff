"""Small real data sets, as pandas frames. In each, `event` is 1 for an event and 0 for censoring."""

from importlib import resources

import pandas as pd

__all__ = [
    "bcdeter",
    "bladder",
    "bladder_panel",
    "cgd",
    "channing",
    "coal",
    "gehan",
    "heart",
    "kidney",
    "stanford2",
    "veteran",
]


def _read(name: str) -> pd.DataFrame:
    with resources.files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)


def gehan() -> pd.DataFrame:
    """Weeks of remission of 42 leukaemia patients given 6-MP or a placebo. Freireich et al. (1963), Blood 21."""
    return _read("gehan")


def veteran() -> pd.DataFrame:
    """Days survived by 137 men with lung cancer.

    Kalbfleisch and Prentice (1980), The Statistical Analysis of Failure Time Data.
    """
    return _read("veteran")


def stanford2() -> pd.DataFrame:
    """Days survived after 184 heart transplants, with a mismatch score `t5`.

    Miller and Halpern (1982), Biometrika 69.
    """
    return _read("stanford2")


def channing() -> pd.DataFrame:
    """Ages in months at which 462 residents entered and left a retirement home. Hyde (1980), Biostatistics Casebook.

    One row has `entry` after `exit`, so fit it with `on_invalid="drop"`.
    """
    return _read("channing")


def heart() -> pd.DataFrame:
    """Start/stop rows of 103 heart transplant candidates, in days. Crowley and Hu (1977), JASA 72."""
    return _read("heart")


def kidney() -> pd.DataFrame:
    """Days to infection at two catheter sites in each of 38 patients. McGilchrist and Aisbett (1991), Biometrics 47."""
    return _read("kidney")


def cgd() -> pd.DataFrame:
    """Recurrent infections of 128 patients, in days. International CGD Cooperative Study Group (1991), NEJM 324."""
    return _read("cgd")


def bladder() -> pd.DataFrame:
    """Recurrences of bladder tumours in 116 patients, in months. Byar (1980); Andrews and Herzberg (1985), Data."""
    return _read("bladder_exact")


def bladder_panel() -> pd.DataFrame:
    """`bladder` counted between artificial six-monthly visits. It is not the published bladder panel data."""
    return _read("bladder_panel")


def bcdeter() -> pd.DataFrame:
    """Months to cosmetic deterioration of 95 women, in (`lower`, `upper`].

    Finkelstein and Wolfe (1985), Biometrics 41.
    """
    return _read("bcdeter")


def coal() -> pd.DataFrame:
    """Dates of 191 British coal-mine explosions, 1851 to 1962. Jarrett (1979), Biometrika 66."""
    return _read("coal")
