"""ClusterModule: each batch is shared among the nodes of a Ray cluster.

The nodes keep no state. Each call sends them the weights, and gets back the sum of their gradients,
so a node that is lost costs only its shard, which another computes again.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import xxhash

import ortcore.cluster
from ortcore import OrtValue, SessionOptions
from ortcore.errors import FallbackWarning, InvalidArgument, warn
from ortcore.frontend import Array, Misuse
from ortcore_training.api.module import Module
from ortcore_training.api.shards import Batch, Weighing, is_close, weighted_sum
from ortcore_training.api.state import CheckpointState
from ortcore_training.models import derived
from ortcore_training.models.layout import gradient_name

if TYPE_CHECKING:
    from ortcore.cluster import ClusterOptions, InferenceSession

# So many rows of the first batch show whether the model can be split.
_TRIAL_ROWS = 5


class _Result(NamedTuple):
    gradients: dict[str, Array]
    # The other outputs of each shard.
    outputs: list[dict[str, Array]]
    weighing: Weighing


class ClusterModule(Module):
    """Training calls run on the cluster. The state, the optimizer and eval calls stay here.

    Args:
        address, providers, cluster_options: as for `ortcore.cluster.InferenceSession`.
        exact: a batch whose shards would not add up to the whole runs on one node, with a warning.
            With False it is split all the same, and BatchNormalization sees one shard at a time.
    """

    def __init__(
        self,
        train_model_uri: str | os.PathLike[str],
        state: CheckpointState,
        eval_model_uri: str | os.PathLike[str] | None = None,
        device: str | None = None,
        session_options: SessionOptions | None = None,
        *,
        address: str | None = None,
        providers: Sequence[Any] | None = None,
        cluster_options: "ClusterOptions | None" = None,
        exact: bool = True,
    ) -> None:
        self._arguments: dict[str, Any] = {
            "providers": providers,
            "address": address,
            "sess_options": session_options,
            "cluster_options": cluster_options,
        }
        self._is_exact = exact
        self._cluster: InferenceSession | None = None
        self._is_closed = False
        # What the trial found: why batches cannot be split, or the outputs that have rows.
        self._obstacle = ""
        self._with_rows: set[str] | None = None
        self._warned: set[str] = set()
        super().__init__(train_model_uri, state, eval_model_uri, device, session_options)

    def _open(self) -> None:
        if self._layout.updates and self._is_exact:
            self._obstacle = "BatchNormalization takes its statistics from the whole batch"
        if self._tensors.weights:
            self._replicas()

    def _replicas(self) -> "InferenceSession":
        """Frozen weights are sent once, and again only if they have been changed."""
        if self._is_closed:
            raise Misuse("The module is closed.")
        changing = {*self._layout.trainable, *self._layout.updates}
        names = [name for name in self._layout.parameters if name not in changing]
        frozen = {name: value.numpy() for name, value in self._tensors.fed(names).items()}
        digests = [
            xxhash.xxh3_128_digest(x.reshape(-1).view(np.uint8).data) for x in frozen.values()
        ]
        if self._cluster is None or digests != self._digests:
            derived.embed(model := self._train.model(), frozen)
            old, self._cluster = (
                self._cluster,
                ortcore.cluster.InferenceSession(model, **self._arguments),
            )
            self._digests: list[bytes] = digests
            if old:
                old.close()
        return self._cluster

    def _differentiate(self, feed: Mapping[str, Any]) -> dict[str, OrtValue]:
        cluster = self._replicas()
        batch = Batch.of({name: np.asarray(value) for name, value in feed.items()}, self._train)
        parts = batch.even_parts(self._shard_count(cluster, batch))
        result = self._compute(cluster, batch, parts)
        if self._is_exact and not result.weighing.is_exact:
            self._warn_once("the means in the loss count different rows")
            result = self._compute(cluster, batch, parts := batch.even_parts(1))
        for name in self._layout.trainable:
            total, term = self._tensors.gradients[name], result.gradients[gradient_name(name)]
            total.update_inplace(
                np.asarray(total.numpy() + term if self._tensors.accumulates else term)
            )
        outputs = self._joined(result, parts, self._with_rows or set())
        return {name: OrtValue.ortvalue_from_numpy(array) for name, array in outputs.items()}

    def _shard_count(self, cluster: "InferenceSession", batch: Batch) -> int:
        if not batch.names:
            self._obstacle = "the model fixes the size of its batch"
        if cluster.replicas() < 2:
            return 1
        if batch.rows > 1 and not self._obstacle and self._with_rows is None:
            self._try_splitting(cluster, batch)
        if self._obstacle:
            self._warn_once(self._obstacle)
        return 1 if self._with_rows is None else max(min(cluster.replicas(), batch.rows), 1)

    def _try_splitting(self, cluster: "InferenceSession", batch: Batch) -> None:
        """Compare a few rows, in two unequal shards, with the same rows together."""
        rows = min(batch.rows, _TRIAL_ROWS)
        parts = [range(rows // 2), range(rows // 2, rows)]
        try:
            whole = self._compute(cluster, batch, [range(rows)])
            split = self._compute(cluster, batch, parts)
        except InvalidArgument as error:
            self._compute(cluster, batch, batch.even_parts(1))  # Bad input is not an obstacle.
            self._obstacle = f"the model cannot take part of a batch ({error})"
            return
        expected = self._joined(whole, [range(rows)], set())
        if not np.isfinite(expected[self._layout.outputs[0]]).all():
            # Perhaps these rows' labels are all ignored. The next batch is tried.
            return
        with_rows = {n for n, x in expected.items() if x.shape != split.outputs[0][n].shape}
        found = self._joined(split, parts, with_rows)
        if self._is_exact:
            if not split.weighing.is_exact:
                self._warn_once("the means in the loss count different rows")
                return
            gradients = [[*result.gradients.values()] for result in (split, whole)]
            pairs = [gradients, *([[found[name]], [expected[name]]] for name in expected)]
            if not all(is_close(*pair) for pair in pairs):
                self._obstacle = "the loss or an output mixes rows in other ways than a sum or mean"
                return
        self._with_rows = with_rows

    def _compute(
        self, cluster: "InferenceSession", batch: Batch, parts: Sequence[range]
    ) -> _Result:
        changing = self._tensors.fed([*self._layout.trainable, *self._layout.updates])
        weighing = Weighing(self._layout)
        gradients, outputs = cluster.sum(
            [batch.part(rows) | self._noise(rows.start, max(len(rows), 1)) for rows in parts],
            [gradient_name(name) for name in self._layout.trainable],
            shared={name: value.numpy() for name, value in changing.items()},
            weigh=weighing,
        )
        return _Result(gradients, outputs, weighing)

    def _joined(
        self, result: _Result, parts: Sequence[range], with_rows: set[str]
    ) -> dict[str, Array]:
        by_rows = [len(rows) / parts[-1].stop for rows in parts] if len(parts) > 1 else []
        joined = {}
        for name in self._returned:
            arrays = [shard[name] for shard in result.outputs]
            if len(arrays) == 1:
                joined[name] = arrays[0]
            elif name in with_rows:
                joined[name] = np.concatenate(arrays)
            else:
                is_statistic = name in self._layout.updates.values()
                joined[name] = weighted_sum(
                    arrays, by_rows if is_statistic else result.weighing.weights
                )
        return joined

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            cure = " Pass exact=False to split it all the same." if "BatchNorm" in reason else ""
            warn(f"The batch runs on one node, since {reason}.{cure}", FallbackWarning)

    def explain(self) -> Any:
        """Which node runs what, and why."""
        return self._replicas().explain()

    def close(self) -> None:
        """End the actors. Eval calls and the export still work."""
        self._is_closed = True
        if self._cluster:
            self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
