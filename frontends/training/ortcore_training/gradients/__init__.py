"""The pass that builds a backward graph from standard operators. See docs/gradients.md."""

# Imported first, so that a user's rule replaces one of these.
from ortcore_training.gradients import definitions as definitions
from ortcore_training.gradients import operator as operator
from ortcore_training.gradients import rules as rules
