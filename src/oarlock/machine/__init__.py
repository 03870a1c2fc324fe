"""What this machine has, and what work costs on it."""
