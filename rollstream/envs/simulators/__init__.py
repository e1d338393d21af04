"""Batched simulators of other libraries, whose data lives on a device.

`kinds.py` has a class for each interface, `recognise.py` chooses among them, and `adapter.py` joins
them for the torch loop. `jax_env.py` is for functional JAX envs.
"""
