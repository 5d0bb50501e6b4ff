"""Mixing kernels k(t, y), each with its integral over t. Parameters broadcast against the measure's pieces."""

from crmpp.kernels.base import Kernel
from crmpp.kernels.product import Product
from crmpp.kernels.smooth import Custom, Exponential, Gaussian, LogNormal
from crmpp.kernels.steps import Bathtub, DykstraLaud, Falling, OrnsteinUhlenbeck, Rectangular

__all__ = [
    "Bathtub",
    "Custom",
    "DykstraLaud",
    "Exponential",
    "Falling",
    "Gaussian",
    "Kernel",
    "LogNormal",
    "OrnsteinUhlenbeck",
    "Product",
    "Rectangular",
]
