"""ClusterModule: each batch is shared among the nodes of a Ray cluster.

The nodes keep no state. Each call sends them the weights, and gets back the sum of their gradients,
so a node that is lost costs only its shard, which another computes again.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xxhash

import ortcore.cluster
from ortcore import OrtValue, SessionOptions
from ortcore.frontend import Explanation, Misuse
from ortcore_training.api.module import Module
from ortcore_training.api.shards import Batch, Result, Weighing
from ortcore_training.api.splitting import Splitter
from ortcore_training.api.state import CheckpointState
from ortcore_training.models import derived
from ortcore_training.models.layout import gradient_name

if TYPE_CHECKING:
    from ortcore.cluster import ClusterOptions, InferenceSession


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
        self._start = functools.partial(
            ortcore.cluster.InferenceSession,
            providers=providers,
            address=address,
            sess_options=session_options,
            cluster_options=cluster_options,
        )
        self._cluster: InferenceSession | None = None
        # Of the frozen weights that the nodes have.
        self._digests: list[bytes] = []
        self._is_closed = False
        super().__init__(train_model_uri, state, eval_model_uri, device, session_options)
        self._splitter = Splitter(self._layout, is_exact=exact)

    def _open(self) -> None:
        if self._tensors.weights:
            self._replicas()

    @property
    def _changing(self) -> list[str]:
        return [*self._layout.trainable, *self._layout.updates]

    def _replicas(self) -> "InferenceSession":
        """Frozen weights are sent once, and again only if they have been changed."""
        if self._is_closed:
            raise Misuse("The module is closed.")
        changing = set(self._changing)
        frozen = {name: x.numpy() for name, x in self._weights.items() if name not in changing}
        digests = [xxhash.xxh3_128_digest(x.ravel().view(np.uint8).data) for x in frozen.values()]
        if self._cluster is None or digests != self._digests:
            derived.embed(model := self._train.model(), frozen)
            old, self._cluster, self._digests = self._cluster, self._start(model), digests
            if old:
                old.close()
        return self._cluster

    def _differentiate(self, feed: Mapping[str, Any]) -> dict[str, OrtValue]:
        cluster = self._replicas()
        gradients, outputs = self._splitter.run(
            Batch.of(feed, self._train), cluster.replicas(), functools.partial(self._sum, cluster)
        )
        for name in self._layout.trainable:
            total, term = self._tensors.gradients[name], gradients[gradient_name(name)]
            total.update_inplace(
                np.asarray(term + total.numpy() if self._tensors.accumulates else term)
            )
        return {name: OrtValue.ortvalue_from_numpy(array) for name, array in outputs.items()}

    def _sum(self, cluster: "InferenceSession", batch: Batch, parts: Sequence[range]) -> Result:
        weighing = Weighing(self._layout.counts)
        gradients, outputs = cluster.sum(
            [batch.part(rows) | self._noise(rows.start, max(len(rows), 1)) for rows in parts],
            [gradient_name(name) for name in self._layout.trainable],
            shared={name: x.numpy() for name, x in self._tensors.fed(self._changing).items()},
            weigh=weighing,
        )
        return Result(parts, gradients, outputs, weighing)

    def explain(self) -> Explanation:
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
