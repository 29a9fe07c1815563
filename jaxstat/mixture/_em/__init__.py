"""EM from one start or many, for any component family."""
