"""Lévy intensities. Jumps v are held on the real line: x = log v on (0, ∞), and x = logit v on (0, 1)."""

from crmpp.levy.base import Levy
from crmpp.levy.beta import BetaProcess, RelativeBetaProcess, StableBetaProcess
from crmpp.levy.custom import CustomProcess
from crmpp.levy.gamma import GammaProcess, GeneralizedGammaProcess, InverseGaussianProcess, StableProcess
from crmpp.levy.local import BetaStacyProcess, DirichletProcess
from crmpp.levy.truncation import choose_num_jumps, remainder_moments

__all__ = [
    "BetaProcess",
    "BetaStacyProcess",
    "CustomProcess",
    "DirichletProcess",
    "GammaProcess",
    "GeneralizedGammaProcess",
    "InverseGaussianProcess",
    "Levy",
    "RelativeBetaProcess",
    "StableBetaProcess",
    "StableProcess",
    "choose_num_jumps",
    "remainder_moments",
]
