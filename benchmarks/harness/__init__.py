"""How a case is timed and checked."""
