"""What a job does with each row, worked out from the model and the user's choices."""

from ortcore.errors import InvalidArgument, warn
from ortcore.frontend import Context, Model
from ortcore_cluster.jobs.compute.batch_axis import batch_axes, mixes_rows
from ortcore_cluster.jobs.compute.feeds import Feeds
from ortcore_cluster.jobs.compute.outputs import Outputs
from ortcore_cluster.jobs.compute.recipe import Recipe
from ortcore_cluster.jobs.inputs.source import Request


class Plan:
    """It holds nothing of the graph, and is sent to each worker once."""

    def __init__(self, model: Model, context: Context, recipe: Recipe, batch_size: int) -> None:
        if batch_size < 1:
            raise InvalidArgument(f"The batch size is {batch_size}, but must be at least 1.")
        self.recipe = recipe
        self.feeds = Feeds(model.inputs, recipe)
        fixed = self.feeds.fixed_batch
        self.outputs = Outputs(model.outputs, batch_axes(model, context, fixed), recipe, fixed)
        if (alone := self.outputs.alone) and not fixed and batch_size > 1:
            warn(f"Output {alone[0]!r} shows no batch axis, so rows are run one at a time.")
        self.batch_size = fixed or (1 if alone else batch_size)
        self.mixes_rows = mixes_rows(model.graph)

    def request(self, encoding: str | None = None) -> Request:
        recipe = self.recipe
        kept = frozenset([*recipe.keep, *([recipe.text] if recipe.text else [])])
        is_required = recipe.before is None
        return Request(self.feeds.columns, self.feeds.numeric, kept, is_required, encoding)
