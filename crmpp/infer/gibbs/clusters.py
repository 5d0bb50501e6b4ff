"""The conditional laws of one measure: of the partition, of the clusters' locations, and of the measure itself."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from crmpp.infer.gibbs.program import Observed
from crmpp.levy import GammaProcess, Levy
from crmpp.levy.numeric import damp, size_exponent
from crmpp.measures.cells import Cells, coarse_cells
from crmpp.measures.jumps import log_arrivals
from crmpp.measures.measure import Measure, joined
from crmpp.measures.sample import MeasureSite, Repeated
from crmpp.numerics.arrays import Numeric, Shape, real
from crmpp.numerics.laws import quietly
from crmpp.numerics.loops import open_uniform
from crmpp.numerics.special import log_rising

_LOCATION_MOVES = 4


class Events(NamedTuple):
    """Each event of an observed site: its row, its member of the batch, and whether the slot is in use."""

    row: Array
    member: Array
    present: Array


class Partition(NamedTuple):
    """Cluster locations and sizes, with the measure's batch axes first, and each event's cluster by observed site."""

    locations: Array
    counts: Array
    cluster: dict[str, Array]


class Conditionals(ABC):
    def __init__(
        self, site: MeasureSite, batch: Shape, observed: dict[str, Observed], events: dict[str, Events]
    ) -> None:
        self.site, self.batch, self.observed, self.events = site, batch, observed, events

    @abstractmethod
    def initial(self, key: Array) -> Partition:
        """Clusters from which to draw a first measure. They hold no events yet."""

    @abstractmethod
    def regroup(self, key: Array, measure: Measure) -> Partition:
        """A draw of the partition and its locations, given the measure. Too many clusters make the counts NaN."""

    @abstractmethod
    def log_marginal(self, partition: Partition) -> Array:
        """The log density of the data and the partition, with the measure integrated out."""

    @abstractmethod
    def sample_measure(self, key: Array, partition: Partition) -> Measure: ...

    def exposure(self, locations: Numeric, spread: Numeric = 0.0) -> Array:
        return real(sum(site.exposure(locations, spread) for site in self.observed.values()))

    def _tally(self, values: dict[str, Array], labels: dict[str, Array], size: int) -> Array:
        table = jnp.zeros((math.prod(self.batch), size))
        for name, label in labels.items():
            events = self.events[name]
            table = table.at[events.member, label].add(jnp.where(events.present, values[name], 0.0), mode="drop")
        return table.reshape(*self.batch, size)

    def _sizes(self, labels: dict[str, Array], size: int) -> Array:
        return self._tally(dict.fromkeys(labels, real(1.0)), labels, size)

    def _log_kernels(self, partition: Partition, locations: Numeric, spread: Numeric = 0.0) -> Array:
        """Σ log k(x, y) over each cluster's events."""
        values = {
            name: site.log_kernel(locations, spread)[self.events[name].row, partition.cluster[name]]
            for name, site in self.observed.items()
        }
        return self._tally(values, partition.cluster, partition.counts.shape[-1])

    def _allocate(self, key: Array, measure: Measure) -> dict[str, Array]:
        """Each event's piece of the measure, with probability ∝ weight · k(x, y)."""
        log_weights, chosen = measure.log_weights.reshape(math.prod(self.batch), -1), {}
        for index, (name, site) in enumerate(self.observed.items()):
            events = self.events[name]
            logits = site.log_kernel(measure.locations, measure.widths)[events.row] + log_weights[events.member]
            cumulative = jnp.cumsum(jnp.exp(logits - logits.max(1, keepdims=True)), 1)
            level = open_uniform(jax.random.fold_in(key, index), events.row.shape) * cumulative[:, -1]
            chosen[name] = (cumulative[:, :-1] < level[:, None]).sum(1)
        return chosen


class CellConditionals(Conditionals):
    """A gamma process on a discrete base. Its cells are the clusters, and their weights are conjugate."""

    def _prior(self) -> tuple[Cells, GammaProcess]:
        cells = self.site.cells()
        levy = self.site.levy_along(cells.locations).scale(cells.probs)
        if not isinstance(levy, GammaProcess):
            raise ValueError("On Cells, MixtureGibbs needs a GammaProcess. Use a NumPyro distribution as the base.")
        return cells, levy

    def _partition(self, cluster: dict[str, Array]) -> Partition:
        cells = self.site.cells()
        return Partition(jnp.zeros(0), self._sizes(cluster, jnp.shape(cells.probs)[-1]), cluster)

    def initial(self, key: Array) -> Partition:
        return self._partition({})

    def regroup(self, key: Array, measure: Measure) -> Partition:
        return self._partition(self._allocate(key, measure))

    def log_marginal(self, partition: Partition) -> Array:
        (cells, levy), counts = self._prior(), partition.counts
        exposure = self.exposure(cells.locations, cells.widths)
        weights = (
            log_rising(levy.mass, counts) - counts * jnp.log(levy.rate + exposure) - levy.laplace_exponent(exposure)
        )
        return (weights + self._log_kernels(partition, cells.locations, cells.widths)).sum()

    def sample_measure(self, key: Array, partition: Partition) -> Measure:
        cells, levy = self._prior()
        posterior = GammaProcess(levy.mass + partition.counts, levy.rate + self.exposure(cells.locations, cells.widths))
        log_weights = posterior.sample_log_total(key, partition.counts.shape)
        return joined(Measure(cells.locations, log_weights, cells.widths, self.site.event_dim))


class AtomConditionals(Conditionals):
    """Proposition 2. The measure is its fixed jumps, then a Ferguson-Klass series, then that series' mean remainder."""

    def __init__(
        self,
        site: MeasureSite,
        batch: Shape,
        observed: dict[str, Observed],
        events: dict[str, Events],
        max_clusters: int,
        num_jumps: int,
    ) -> None:
        super().__init__(site, batch, observed, events)
        assert isinstance(self.site.base, dist.Distribution)
        self.base, self.num_jumps = self.site.base.expand(self.batch), num_jumps
        self.max_clusters = min(max_clusters, max(1, sum(len(self.events[name].row) for name in self.observed)))
        self.cells = coarse_cells(self.site.base, 1024 if self.site.event_dim else 96)

    def _sample_locations(self, key: Array, size: int) -> Array:
        return Repeated(self.base, size).sample(key)

    def _log_base(self, locations: Array) -> Array:
        along_first, law = jnp.moveaxis(locations, len(self.batch), 0), quietly(self.base)
        log_prob = jnp.where(law.support(along_first), law.log_prob(along_first), -jnp.inf)
        return jnp.moveaxis(log_prob.sum(range(len(self.batch) + 1, log_prob.ndim)), 0, -1)

    def _where(self, flags: Array, new: Array, old: Array) -> Array:
        return jnp.where(flags.reshape(flags.shape + (1,) * self.site.event_dim), new, old)

    def _log_cluster_weights(self, partition: Partition, locations: Array) -> Array:
        """The numerator of equation (16), without the base."""
        levy = damp(self.site.levy_along(locations), self.exposure(locations))
        weights = levy.log_moment(jnp.maximum(partition.counts, 1)) + self._log_kernels(partition, locations)
        return jnp.where(partition.counts == 0, 0.0, weights)

    def initial(self, key: Array) -> Partition:
        # A few heavy atoms everywhere keep the first sweep from giving each event a cluster of its own.
        events = sum(len(self.events[name].row) for name in self.observed)
        counts = jnp.where(
            jnp.arange(self.max_clusters) < self.max_clusters // 3, 1.0 + events // self.max_clusters * 3, 0.0
        )
        return Partition(
            self._sample_locations(key, self.max_clusters), jnp.broadcast_to(counts, (*self.batch, len(counts))), {}
        )

    def _group(self, key: Array, measure: Measure) -> Partition:
        allocation_key, jitter_key, filler_key = jax.random.split(key, 3)
        atoms, members = self.max_clusters + self.num_jumps, math.prod(self.batch)
        pieces, labels, size = self._allocate(allocation_key, measure), {}, atoms
        for name, piece in pieces.items():  # the remainder is a dust of jumps, so each event there is alone
            labels[name] = jnp.where(piece < atoms, piece, size + jnp.arange(len(piece)))
            size += len(piece)
        occupied = self._sizes(labels, size).reshape(members, size) > 0
        slots = jnp.cumsum(occupied, 1) - 1
        flat = (members, -1, *self.base.event_shape)
        locations, cluster = self._sample_locations(filler_key, self.max_clusters), {}
        placed, centres, widths = locations.reshape(flat), measure.locations.reshape(flat), measure.widths.reshape(flat)
        for index, (name, piece) in enumerate(pieces.items()):
            member, present = self.events[name].member, self.events[name].present
            cluster[name] = jnp.where(present, slots[member, labels[name]], self.max_clusters)
            jitter = open_uniform(jax.random.fold_in(jitter_key, index), widths[member, piece].shape) - 0.5
            place = (centres[member, piece] + jitter * widths[member, piece]).astype(placed.dtype)
            placed = placed.at[member, cluster[name]].set(place, mode="drop")
        counts = jnp.where(slots.max() < self.max_clusters, self._sizes(cluster, self.max_clusters), jnp.nan)
        return Partition(placed.reshape(locations.shape), counts, cluster)

    def regroup(self, key: Array, measure: Measure) -> Partition:
        group_key, move_key = jax.random.split(key)
        partition = self._group(group_key, measure)
        spread = jnp.std(real(self.cells.locations), -1 - self.site.event_dim, keepdims=True)

        def move(state: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
            """Metropolis on equation (16): a draw from the base on odd steps, and a random walk on even ones."""
            (current, weight), keys = state, jax.random.split(jax.random.fold_in(move_key, step), 3)
            proposal, correction = self._sample_locations(keys[0], self.max_clusters), real(0.0)
            size, uniform = open_uniform(keys[1], (2, *weight.shape))
            if self.site.is_diffuse:
                scale = (0.01**size).reshape(weight.shape + (1,) * self.site.event_dim)
                walked = current + spread * scale * jax.random.normal(keys[2], current.shape)
                correction = jnp.where(step % 2, 0.0, self._log_base(walked) - self._log_base(current))
                proposal = jnp.where(step % 2, proposal, self._where(correction > -jnp.inf, walked, current))
            proposal = jnp.where(step == 0, current, proposal)  # step 0 only finds the current weight
            new = self._log_cluster_weights(partition, proposal)
            moves = (jnp.log(uniform) < new - weight + correction) | (step == 0)
            return (self._where(moves, proposal, current), jnp.where(moves, new, weight)), None

        start = partition.locations, jnp.zeros_like(partition.counts)
        return partition._replace(locations=lax.scan(move, start, jnp.arange(_LOCATION_MOVES + 1))[0][0])

    def log_marginal(self, partition: Partition) -> Array:
        cells, locations = self.cells, partition.locations
        lost = size_exponent(self.site.levy_along(cells.locations), self.exposure(cells.locations, cells.widths))
        clusters = self._log_cluster_weights(partition, locations) + jnp.where(
            partition.counts > 0, self._log_base(locations), 0.0
        )
        return clusters.sum() - (lost * cells.probs * jnp.ones((*self.batch, 1))).sum()

    def sample_measure(self, key: Array, partition: Partition) -> Measure:
        keys, cells, event_dim = jax.random.split(key, 4), self.cells, self.site.event_dim

        def tilted(locations: Numeric, spread: Numeric = 0.0) -> Levy:
            return damp(self.site.levy_along(locations), self.exposure(locations, spread))

        levy, counts = tilted(partition.locations), partition.counts
        fixed = levy.log_jump(levy.sample_fixed_jump(keys[0], jnp.maximum(counts, 1), counts.shape))
        locations = self._sample_locations(keys[1], self.num_jumps)
        log_xi, levy = jnp.moveaxis(log_arrivals(keys[2], (self.num_jumps, *self.batch)), 0, -1), tilted(locations)
        log_z, log_keep = levy.propose_increment(log_xi)
        kept = jnp.log(open_uniform(keys[3], log_xi.shape)) < log_keep
        cell_levy = tilted(cells.locations, cells.widths)
        smallest = cell_levy.from_log_increment(cell_levy.propose_increment(log_xi[..., -1:])[0])
        return joined(
            Measure(partition.locations, jnp.where(counts == 0, -jnp.inf, fixed), 0.0, event_dim),
            Measure(
                locations, jnp.where(kept, levy.log_jump(levy.from_log_increment(log_z)), -jnp.inf), 0.0, event_dim
            ),
            Measure(
                cells.locations,
                cell_levy.log_moments_below(smallest)[0] + jnp.log(real(cells.probs)),
                cells.widths,
                event_dim,
            ),
        )
