"""Keys, arrays, spaces and seeds: what envs, policies and collectors all speak. Internal."""
