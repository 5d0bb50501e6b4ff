"""Running one JAX function over many inputs, in float64, on every core or device, in short interruptible batches."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm.auto import tqdm

from crmpp.numerics.arrays import Host
from crmpp.numerics.forks import refuse_if_forked

_GENERATOR = "philox4x32"  # it compiles three times faster than JAX's default
_LEAST_CALL = 32  # inputs; a call's fresh memory costs as much as a few large ones
TRACING = threading.RLock()  # all threads share one stack of NumPyro handlers, so only one may run a model at a time


def key_data(seed: int, stream: int, count: int) -> Host:
    """Independent random keys, as plain integers that `as_key` turns back."""
    return np.random.SeedSequence([seed, stream]).generate_state(2 * count).reshape(count, 2)


def as_key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl=_GENERATOR)


def _partitioner() -> AbstractContextManager[None]:
    """Before JAX 0.12.2, the default partitioner cannot compile Philox's multiplication for several devices."""
    if jax.__version_info__ >= (0, 12, 2):
        return nullcontext()
    from jax._src.config import use_shardy_partitioner

    return use_shardy_partitioner(False)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(name: str, process: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(cores(), f"crmpp-{name}")


def in_background(function: Callable[..., Any], *arguments: Any, pool: str = "run") -> Future[Any]:
    device = jax.config.jax_default_device  # settings like this one belong to a thread

    def run() -> Any:
        with jax.enable_x64(True), jax.default_device(device):
            return function(*arguments)

    return _pool(pool, os.getpid()).submit(run)


def gather(futures: Sequence[Future[Any]], each: Callable[[int, Any], Any]) -> None:
    """Hand over results in order. An error or Ctrl-C cancels the work that has not started."""
    try:
        for index, future in enumerate(futures):
            each(index, future.result())
    finally:
        for future in futures:
            future.cancel()


def progress_bar(show: bool, total: int, description: str) -> tqdm:
    """A bar that appears only once the work has taken two seconds."""
    return tqdm(total=total, desc=description, disable=not show, delay=2, leave=False, unit="draw")


class Batching(NamedTuple):
    """A call takes `rounds` batches of `size` inputs, one after another, so that they share their working memory."""

    size: int
    rounds: int = 1


@partial(jax.jit, static_argnames=("function", "mesh", "rounds"))
def _mapped(function: Callable[..., Any], mesh: Mesh | None, rounds: int, shared: Any, inputs: Any) -> Any:
    def local(shared: Any, inputs: Any) -> Any:
        def run(batch: Any) -> Any:
            if len(jax.tree.leaves(batch)[0]) > 1:
                return jax.vmap(function, (None, 0))(shared, batch)
            return jax.tree.map(lambda leaf: leaf[None], function(shared, jax.tree.map(lambda leaf: leaf[0], batch)))

        with TRACING:
            if rounds == 1:
                return run(inputs)
            results = jax.lax.map(
                run, jax.tree.map(lambda leaf: leaf.reshape(rounds, len(leaf) // rounds, *leaf.shape[1:]), inputs)
            )
            return jax.tree.map(lambda leaf: leaf.reshape(rounds * leaf.shape[1], *leaf.shape[2:]), results)

    if mesh is None:
        return local(shared, inputs)
    split = PartitionSpec("draws")
    return jax.shard_map(local, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False)(
        shared, inputs
    )


class Workers:
    """The default device, or `devices`, which may belong to several processes that all make the same calls."""

    def __init__(self, devices: Sequence[Any] | None = None, progress: bool = False) -> None:
        refuse_if_forked()
        if devices is not None and not (len(devices) and all(isinstance(d, jax.Device) for d in devices)):
            raise ValueError(f"devices must be a list of JAX devices, such as jax.devices(), but got {devices!r}.")
        self.mesh = None if devices is None else Mesh(np.array(devices), ("draws",))
        self.count, self.progress = 1 if devices is None else len(devices), progress
        device = (jax.config.jax_default_device or jax.devices()[0]) if devices is None else devices[0]
        self.on_cpu = getattr(device, "platform", device) == "cpu"
        self._preparing: dict[Callable[..., Any], Future[Any]] = {}
        self._tracing: list[Future[Any]] = []

    def _place(self, tree: Any, *axes: str) -> Any:
        if self.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))

        def place(leaf: Any) -> Array:
            host = np.asarray(leaf)
            return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

        return jax.tree.map(place, tree)

    def share(self, tree: Any) -> Any:
        """Copy `tree` to the devices once, for use in many calls of `map`."""
        with jax.enable_x64(True):
            # Fresh arrays, because JAX remembers the precision at which it first saw each one.
            return self._place(jax.tree.map(np.array, tree))

    def batching(self, values_each: float, total: int) -> Batching:
        """For inputs that each need so many intermediate values. A CPU's batches stay near the size of its cache."""
        budget, most = (2**19, 128) if self.on_cpu else (2**26, 1024)
        size = min(self.count * 2 ** int(np.log2(np.clip(budget / values_each, 1, most))), self.whole(total).size)
        return Batching(size, max(1, _LEAST_CALL * self.count // size) if self.on_cpu and size < total else 1)

    def whole(self, total: int) -> Batching:
        """All the inputs in one call."""
        return Batching(-(-total // self.count) * self.count)

    def _run(self, function: Callable[..., Any], rounds: int, shared: Any, batch: Any) -> Any:
        if self.mesh is None:
            return jax.tree.map(np.asarray, _mapped(function, None, rounds, shared, batch))
        with _partitioner():
            result = _mapped(function, self.mesh, rounds, shared, self._place(batch, "draws"))
        return jax.tree.map(np.asarray, multihost_utils.process_allgather(result, tiled=True))

    def blank_result(self, function: Callable[..., Any], shared: Any, example: Any) -> Any:
        """Zeros in the shape of what `map` would return."""
        shapes = _mapped.eval_shape(function, None, 1, shared, example)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def prepare(self, function: Callable[..., Any], shared: Any, example: Any, batching: Batching) -> None:
        """Start compiling, on a spare core, what `map` will soon need."""
        if self.mesh is None:
            batch = jax.tree.map(lambda leaf: np.repeat(leaf[:1], math.prod(batching), 0), example)
            traced = in_background(_mapped.lower, function, None, batching.rounds, shared, batch, pool="trace")
            self._tracing.append(traced)
            self._preparing[function] = in_background(lambda: traced.result().compile(), pool="compile")

    def finish_tracing(self) -> None:
        """Wait until `prepare` runs no more Python. Its NumPyro handlers must not meet those of the user's own code."""
        wait(self._tracing)

    def map(
        self, function: Callable[..., Any], shared: Any, inputs: Any, batching: Batching, description: str = ""
    ) -> Any:
        """`function(shared, input)` for each input along the first axis. Results are NumPy arrays."""
        refuse_if_forked()
        total, size = len(jax.tree.leaves(inputs)[0]), math.prod(batching)
        # One that has not begun may be queued behind an earlier fit's compilation, which this call need not wait for.
        if (preparing := self._preparing.pop(function, None)) and not preparing.cancel():
            preparing.result()
        outputs: list[Host] = []
        structure: list[Any] = []

        def run(start: int) -> None:
            index = np.minimum(np.arange(start, start + size), total - 1)
            leaves, tree = jax.tree.flatten(
                self._run(function, batching.rounds, shared, jax.tree.map(lambda leaf: leaf[index], inputs))
            )
            with lock:
                if not structure:
                    outputs.extend(np.empty((total, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
                    structure.append(tree)
            for output, leaf in zip(outputs, leaves, strict=True):
                output[start : start + size] = leaf[: total - start]

        lock, starts = threading.Lock(), range(0, total, size)
        with progress_bar(self.progress and bool(description), total, description) as bar:
            if self.mesh is None and self.on_cpu:
                gather([in_background(run, start) for start in starts], lambda *_: bar.update(size))
            else:
                with jax.enable_x64(True):
                    for start in starts:
                        run(start)
                        bar.update(size)
        return jax.tree.unflatten(structure[0], outputs)
