"""Tensor parallelism: one model split over the ranks of an MPI launch."""
