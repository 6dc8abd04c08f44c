"""`grpo doctor`: installation checks, each of which reports a fix if it fails."""
