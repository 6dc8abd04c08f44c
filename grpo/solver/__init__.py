"""`grpo serve`: a web page and an HTTP API that run trained models on problems."""
