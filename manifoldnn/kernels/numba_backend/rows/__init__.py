"""Row programs on the CPU: `plans` and `planner` write instructions for `interpreter`."""
