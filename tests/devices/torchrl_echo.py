import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class TorchRLEcho(EnvBase):
    """Two counters, whose episodes take four and five steps. It never reads from its device."""

    def __init__(self, device="cpu"):
        super().__init__(device=device, batch_size=(2,))
        self.count = torch.zeros(2, dtype=torch.int64).to(device)
        self.lengths = torch.tensor([4, 5]).to(device)
        self.observation_spec = Composite(observation=Unbounded((2, 100)), shape=(2,))
        self.action_spec = Categorical(10, (2,))

    def _set_seed(self, seed):
        pass

    def _with(self, **more):
        seen = self.count[:, None].expand(-1, 100).float()
        return TensorDict(observation=seen, **more, batch_size=(2,), device=self.device)

    def _reset(self, tensordict):
        marks = None if tensordict is None else tensordict.get("_reset", None)
        self.count = self.count * (0 if marks is None else ~marks[:, 0])
        return self._with()

    def _step(self, tensordict):
        self.count = self.count + 1
        done = (self.count == self.lengths)[:, None]
        return self._with(reward=tensordict["action"].float()[:, None], done=done)

    def step_alone(self, current, steps):
        """TorchRL's own loop, with the keys that `Summing` writes."""
        for _ in range(steps):
            current.update({key: self.count.clone() for key in ("action", "shifted", "total")})
            _, current = self.step_and_maybe_reset(current)
