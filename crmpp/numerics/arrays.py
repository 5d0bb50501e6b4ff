"""Array types, and the small helpers that treat concrete and traced values alike."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from crmpp.numerics.forks import refuse_if_forked

Numeric: TypeAlias = Array | NDArray[Any] | float
Host: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Class = TypeVar("Class", bound=type)


def real(value: Any) -> Array:
    """`value` in JAX's current floating-point type."""
    refuse_if_forked()
    # A copy, because JAX remembers the precision at which it first saw a NumPy array, and fits switch precision.
    return jnp.asarray(np.array(value) if isinstance(value, np.ndarray) else value, dtype=jnp.result_type(float))


def epsilon() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


def tiny() -> float:
    return float(jnp.finfo(jnp.result_type(float)).tiny)


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_static_zero(value: Any) -> bool:
    """Whether `value` is the Python number 0, so that a cheaper formula can be chosen while tracing."""
    return isinstance(value, int | float) and value == 0


def leading(values: Numeric, ndim: int) -> Array:
    """Insert axes after the first, so that the rest line up with an array of `ndim` dimensions."""
    values = real(values)
    return values.reshape(values.shape[:1] + (1,) * (ndim + 1 - values.ndim) + values.shape[1:])


def checked(name: str, value: Any, is_valid: Callable[[Any], Any], requirement: str) -> Any:
    """A floating-point parameter. Invalid values raise if concrete, and become NaN if traced."""
    if is_traced(value):
        value = real(value)
        return jnp.where(is_valid(value) & jnp.isfinite(value), value, jnp.nan)
    host = np.array(value, dtype=float)
    bad = ~(is_valid(host) & np.isfinite(host))
    if bad.any():
        raise ValueError(f"{name} must be finite and {requirement}, but got {host[bad][:3].tolist()}.")
    return host if host.ndim else float(host)


def positive(name: str, value: Any) -> Any:
    return checked(name, value, lambda v: v > 0, "positive")


def non_negative(name: str, value: Any) -> Any:
    return checked(name, value, lambda v: v >= 0, "at least 0")


def counted(name: str, value: Any) -> int:
    """A size that fixes array shapes."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a Python integer of at least 1, but got {value!r}.")
    return int(value)


def bucket(size: int, least: int = 8, steps: int = 4) -> int:
    """Round `size` up to one of `steps` values an octave, so that similar sizes share compiled code."""
    if size <= least:
        return least
    unit = max(1, 2 ** int(size - 1).bit_length() // (2 * steps))
    return int(-(-size // unit) * unit)


def padded(values: Host, size: int, fill: Any = 0) -> Host:
    """`values`, extended to `size` along its first axis."""
    return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), fill, values.dtype)])


def static(**options: Any) -> Any:
    """Marks a field of a `pytree` class as fixed at compile time."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(field_specifiers=(static,))
def pytree(cls: Class) -> Class:
    """A dataclass that is a JAX pytree. Rebuilding one skips `__init__`, whose checks would reject JAX's dummies."""
    dataclasses.dataclass(cls, eq=False, init="__init__" not in vars(cls))
    fields = dataclasses.fields(cls)
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        refuse_if_forked()  # code that is already compiled runs no other Python of ours
        return [getattr(node, name) for name in leaves], tuple(getattr(node, name) for name in fixed)

    def unflatten(constants: tuple[Any, ...], children: Any) -> Any:
        node: Any = object.__new__(cls)
        vars(node).update(zip(fixed + leaves, (*constants, *children), strict=True))
        return node

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


Tree = TypeVar("Tree")


def replaced(node: Tree, **changes: Any) -> Tree:
    """A copy of a `pytree` object with some fields changed and no checks run."""
    copy = object.__new__(type(node))
    vars(copy).update(vars(node), **changes)
    return copy
