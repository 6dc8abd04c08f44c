"""Code that is specific to one published system. The core packages never import it."""
