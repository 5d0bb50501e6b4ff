"""Refusing to compute in a process that was forked after JAX had started, where JAX would wait for ever."""

import multiprocessing
import os
from contextlib import suppress
from pathlib import Path

from jax._src.xla_bridge import backends_are_initialized


def _forked_before_import() -> bool:
    """Whether this is a worker in which JAX has started, yet has none of its threads. Only Linux can tell."""
    if multiprocessing.parent_process() is None or not backends_are_initialized():
        return False
    with suppress(OSError):
        return not any("XLA" in (thread / "comm").read_text() for thread in Path("/proc/self/task").iterdir())
    return False


_lost_threads = _forked_before_import()


def _note_fork() -> None:
    global _lost_threads
    _lost_threads = backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refuse_if_forked() -> None:
    if _lost_threads:
        raise RuntimeError(
            "This process was forked from one that had already used JAX, whose threads do not survive a fork. "
            'Start workers with spawn, as in multiprocessing.get_context("spawn").Pool().'
        )
