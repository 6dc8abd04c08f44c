"""Data loading: sources, row validation, train and evaluation splits, prompt sampling and tokenization."""
