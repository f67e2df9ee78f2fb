"""Nodes on seeded random shapes, at least one for each rule and each definition."""

from tests.frontends.training.gradients.cases import fused, general, images, sequences
from tests.frontends.training.gradients.cases.drawing import Draw


def all_cases(seed):
    families = [f for module in (general, images, sequences, fused) for f in module.FAMILIES]
    return [case for family in families for case in family(Draw(seed))]
