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
        feeds = [{name: inputs[name] for name in names if name in inputs} for names in self._inputs]
        return self.send_each(actors, feeds, [None] * len(feeds))

    def send_each(
        self,
        actors: Sequence[Ref],
        feeds: Sequence[Mapping[str, Value]],
        turns: Sequence[Turn | None],
    ) -> list[Ref]:
        """As `send`, with a feed for each stage, and its turn if the batch is of a sequence."""
        inboxes: list[list[Ref]] = [[] for _ in self.bundles]
        replies = []
        for number, (owner, bundles) in enumerate(zip(self.owners, self.bundles)):
            run = actors[owner].run
            run = run.options(num_returns=1 + len(bundles)) if bundles else run
            with sending():
                returned = run.remote(number, turns[number], feeds[number], *inboxes[number])
            reply, *onward = returned if bundles else [returned]
            for readers, bundle in zip(bundles, onward):
                for reader in readers:
                    inboxes[reader].append(bundle)
            replies.append(reply)
        return replies
