"""Equation problems built from LaTeX papers: multiple choice, fill in the blank, and full equation."""
