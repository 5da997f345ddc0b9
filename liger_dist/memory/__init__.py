"""What is kept for backward: the activation levels, host offload and the planner."""
