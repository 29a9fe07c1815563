"""Users' functions as arguments of compiled programs."""
