"""How a batch passes through a replica's stages."""

from collections.abc import Mapping, Sequence

from ortcore.frontend import Step, Value
from ortcore_cluster.calls import Ref, sending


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
        inboxes: list[list[Ref]] = [[] for _ in self.bundles]
        replies = []
        for number, (owner, bundles) in enumerate(zip(self.owners, self.bundles)):
            fed = {name: inputs[name] for name in self._inputs[number] if name in inputs}
            run = actors[owner].run
            run = run.options(num_returns=1 + len(bundles)) if bundles else run
            with sending():
                returned = run.remote(number, fed, *inboxes[number])
            reply, *onward = returned if bundles else [returned]
            for readers, bundle in zip(bundles, onward):
                for reader in readers:
                    inboxes[reader].append(bundle)
            replies.append(reply)
        return replies
