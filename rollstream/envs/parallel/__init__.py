"""Many envs as one: in this process, or in workers through shared memory."""
