"""Episodes to and from Minari."""
