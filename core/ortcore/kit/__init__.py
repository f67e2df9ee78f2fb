"""Code that providers share. They import it through `ortcore.plugin`."""
