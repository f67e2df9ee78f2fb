"""How a batch passes through a replica's stages."""

from collections.abc import Mapping, Sequence

from ortcore.frontend import Step, Value
from ortcore_cluster.calls import Ref, sending
from ortcore_cluster.stage_state import Turn


class Wiring:
    """Plain data, so that a worker can send batches as the driver does."""

    def __init__(self, stages: Sequence[Step]) -> None:
        # For each stage: the position of its host, and the values that it reads.
        self.owners = [stage.owner for stage in stages]
        self._inputs = [stage.inputs for stage in stages]
        # For each stage, its outputs by the set of stages that read them.
        self.bundles: list[dict[tuple[int, ...], list[str]]] = [{} for _ in stages]
        for bundles, stage in zip(self.bundles, stages):
            for name in stage.outputs:
                if readers := tuple(at for at, other in enumerate(stages) if name in other.inputs):
                    bundles.setdefault(readers, []).append(name)

    def send(self, actors: Sequence[Ref], inputs: Mapping[str, Value]) -> list[Ref]:
        """Call every stage now, each with references to what it will read. Gives the replies."""
        return self.send_each(actors, self._feeds(inputs), [None] * len(self.owners))

    def send_each(
        self,
        actors: Sequence[Ref],
        feeds: Sequence[Mapping[str, Value]],
        turns: Sequence[Turn | None],
    ) -> list[Ref]:
        """As `send`, with a feed for each stage, and its turn if the batch is of a sequence."""
        methods = [actors[owner].run for owner in self.owners]
        return [reply for (reply,) in self._call(methods, list(zip(turns, feeds)), 1)]

    def send_keeping(
        self, actors: Sequence[Ref], inputs: Mapping[str, Value], shared: Ref, kept: Sequence[str]
    ) -> tuple[list[Ref], list[Ref]]:
        """As `send`, with more inputs in `shared`. Also gives each stage's `kept` outputs."""
        methods = [actors[owner].run_keeping for owner in self.owners]
        answers = self._call(methods, [(kept, feed, shared) for feed in self._feeds(inputs)], 2)
        return [reply for reply, _ in answers], [outputs for _, outputs in answers]

    def _feeds(self, inputs: Mapping[str, Value]) -> list[dict[str, Value]]:
        return [{name: inputs[name] for name in names if name in inputs} for names in self._inputs]

    def _call(
        self, methods: Sequence[Ref], arguments: Sequence[Sequence[object]], count: int
    ) -> list[list[Ref]]:
        """The first `count` results of each stage's method. Its bundles follow those."""
        inboxes: list[list[Ref]] = [[] for _ in self.bundles]
        answers = []
        for number, (method, bundles) in enumerate(zip(methods, self.bundles)):
            is_single = count + len(bundles) == 1
            method = method if is_single else method.options(num_returns=count + len(bundles))
            with sending():
                returned = method.remote(number, *arguments[number], *inboxes[number])
            results = [returned] if is_single else returned
            for readers, bundle in zip(bundles, results[count:]):
                for reader in readers:
                    inboxes[reader].append(bundle)
            answers.append(results[:count])
        return answers
