"""From the nodes' claims and budgets to stages on hosts. Plain data: nothing here uses Ray."""
