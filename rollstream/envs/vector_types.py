"""The vector envs that hold single Gymnasium envs, and so answer `call` and `reset_mask`."""

from abc import abstractmethod
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv


class OwnVectorEnv(VectorEnv[Any, Any, Any]):
    """The base of `rollstream.VectorEnv`, which adapters cannot import since it imports them."""

    #: As on an `AsyncVectorEnv` that has no worker function of the user's.
    worker = None

    @abstractmethod
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]: ...

    @abstractmethod
    def set_attr(self, name: str, values: Any) -> None: ...


IN_PROCESSES = AsyncVectorEnv, OwnVectorEnv
WITH_SUB_ENVS = SyncVectorEnv, AsyncVectorEnv, OwnVectorEnv
