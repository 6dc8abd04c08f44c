"""`grpo compare`: runs a grid of recipes over seeds, and compares their held-out scores and stability."""

# The environment variable with a child run's arguments as a JSON list. They may include credentials, and other users
# can read a process's command line.
ARGUMENTS_VARIABLE = "GRPO_CHILD_ARGUMENTS"
