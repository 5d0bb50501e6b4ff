"""Loads JAX and NumPyro whole, whatever was imported before.

ArviZ 1.x leaves lazy stand-ins for both. If the next import names a subpackage, as `import numpyro.distributions`
does, Python runs that subpackage twice and keeps a copy without its submodules, so that `numpyro.factor` raises.
"""

import sys

import jax
import numpyro


def _reattach_submodules(package: str) -> None:
    for name, module in list(sys.modules.items()):
        parent, _, child = name.rpartition(".")
        if name.startswith(f"{package}.") and module is not None and sys.modules.get(parent) is not None:
            vars(sys.modules[parent]).setdefault(child, module)


_reattach_submodules(jax.__name__)
_reattach_submodules(numpyro.__name__)
