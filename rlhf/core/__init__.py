"""The mathematics of PPO, on tensors alone."""
