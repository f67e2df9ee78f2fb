"""Proving from a graph that no row of a batch affects another."""
