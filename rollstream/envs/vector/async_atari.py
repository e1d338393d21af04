"""The adapter for ALE's vector env in its async mode.

ALE sends actions only to the sub-envs of its last answer, and to all of them, so none can be held
back or reset alone. Between two calls from the step loop, that answer is always still open.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.keys import OBSERVATION, Key
from rollstream.envs.base import EnvSettings
from rollstream.envs.vector.atari import episode_start, require_known_actions
from rollstream.envs.vector.first_ready import FirstReadyEnvs, Results
from rollstream.envs.vector.traits import Traits


class AsyncAtariEnvs(FirstReadyEnvs):
    """Tells a reset from a step by the frame at which the game began.

    The flags do not show it, since a game goes on after a lost life under `life_loss_info`.
    """

    def __init__(self, env: Any, settings: EnvSettings, traits: Traits) -> None:
        _require_supported(env, traits)
        super().__init__(env, settings)
        self.batch_size, self._same_step = env.batch_size, traits.same_step
        self._codec = self._make_codec()
        self._has_begun = False
        self._reset_answer: Any = None
        self._awaits_reset = np.ones(self.num_envs, bool)
        self._starts = np.zeros(self.num_envs, np.int64)

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        """Starts to reset all sub-envs. Their first observations come from `recv_ready`."""
        env = self.envs[0]
        if self._has_begun:  # ALE would reset a sub-env while another thread steps it
            for _ in range(self.num_envs // self.batch_size - 1):
                self.settings.heartbeat.beat()
                env.recv()
        else:
            _require_unused(env)
        self._has_begun = self._awaits_reset[:] = True
        self.settings.heartbeat.beat()
        seed = None if seeds is None else np.array([each % 2**31 for each in seeds])
        seen, info = env.reset(seed=seed)
        nothing = np.zeros(self.batch_size, bool)
        self._reset_answer = seen, nothing, nothing, nothing, info

    def send_to(self, ids: Array, actions: Mapping[Key, Array]) -> None:
        (encoded,) = self._codec(actions)
        require_known_actions(self.envs[0], encoded)
        self.envs[0].send(encoded)

    def recv_ready(self) -> Results:
        self.settings.heartbeat.beat()
        answer, self._reset_answer = self._reset_answer or self.envs[0].recv(), None
        seen, _, terminated, truncated, info = answer
        ids, starts = info["env_id"], episode_start(info)
        restarted, stepped = starts != self._starts[ids], ~self._awaits_reset[ids]
        self._starts[ids], self._awaits_reset[ids] = starts, False
        if not self._same_step:
            stepped &= ~restarted
            return self._results(answer, stepped, stepped)
        over = stepped & restarted & (terminated | truncated)
        results = self._results(answer, stepped, stepped & ~over)  # that info is the new game's
        if over.any():
            results.after[OBSERVATION] = last = seen.copy()
            last[over] = info["final_obs"][over]
        return results


def _require_supported(env: Any, traits: Traits) -> None:
    base_env = traits.layers[-1]
    size, count = base_env.batch_size, base_env.num_envs
    if env is not base_env:
        raise ValueError(
            f"{type(env).__name__} wraps an AtariVectorEnv that steps {size} of its {count} "
            "sub-envs at a time, and wrappers take each row for the same sub-env at every step. "
            "Give the bare env, or leave batch_size out."
        )
    if count % size:
        raise ValueError(
            f"AtariVectorEnv's batch_size, {size}, does not divide its {count} sub-envs, so the "
            "steps that are under way cannot all be awaited before a reset. Choose one that does."
        )


def _require_unused(env: Any) -> None:
    """No actions step nothing, and ALE's error for them shows whether it was ever reset."""
    try:
        env.ale.send([], [])
    except RuntimeError:
        return
    except ValueError:
        pass
    raise ValueError(
        "This AtariVectorEnv has been reset before, and in its async mode nothing shows which of "
        "its steps are still under way. Give the collector a new one, or a factory."
    )
