"""`rollstream eval`: plays episodes with the policy of a saved run."""
