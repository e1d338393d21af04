"""`inference="central"`: one process holds the policy, and acts for the envs of all workers.

     each worker                                        the policy server
    runner, step loop, recurrent state
    ServerCaller ── inputs ──► its rows of a table ──► all rows that are ready, in one call
                 ◄─ outputs ── (shared memory)     ◄──
                 ── a signal each way, on its own socket ──

The server keeps nothing of any env, so it can be replaced in the middle of a rollout.
"""
