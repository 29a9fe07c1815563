"""The operations on a mixture that EM and Gibbs share, for any component family."""
