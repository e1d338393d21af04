"""Runs a `TorchEnv`'s steps without Python: `compile_rollout`.

    one step of `TorchLoop` --recording--> a graph that updates tensors in place
                            --torch.compile--> fused kernels --on CUDA--> a CUDA graph

The step is the eager loop's own code: reset, policy, step and storing. The graph's arguments are
the very tensors of the env, the policy and the loop, so weight updates reach it, and eager steps
can be mixed with compiled ones.

Start reading at `loop.py`. The recorder is `policies/compiled/step_recording.py`.
"""
