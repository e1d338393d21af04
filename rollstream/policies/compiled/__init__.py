"""Runs a policy without Python: `compile_policy`.

    policy --tracing--> a pure graph --engine's export--> bytes, shared by all workers
                        (inputs, noise, weights and constants are all its arguments)

Every worker traces its own policy, which takes milliseconds, and checks the result against that
policy. Only the export is slow, so workers share it, by the graph's digest. On a GPU, a CUDA graph
takes the place of the trace and the export.

Start reading at `compiler.py`, which calls `dry_run.py` to trace and check, and installs a
`Program` to run at each step. `step_recording.py` extends the tracer to an env's whole step, for
`rollout/compiled`.
"""
