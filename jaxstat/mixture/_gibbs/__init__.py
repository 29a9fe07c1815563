"""Gibbs sampling with mode jumps and relabeling, for any component family."""
