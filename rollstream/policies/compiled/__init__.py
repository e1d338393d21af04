"""Runs a policy without Python: `compile_policy`.

    policy --tracing--> a pure graph --engine's export--> bytes, shared by all workers
                        (inputs, noise, weights and constants are all its arguments)

Every worker traces its own policy, which takes milliseconds, and checks the result against that
policy. Only the export is slow, and it is looked up by the graph's digest.
"""
