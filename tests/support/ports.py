"""An env that owns a loopback port, as a simulator does."""

import contextlib
import socket

import gymnasium
import numpy as np


@contextlib.contextmanager
def free_ports(count):
    """Ports that no other test can be given meanwhile, since their TCP twins are held."""
    with contextlib.ExitStack() as stack:
        ports = []
        while len(ports) < count:
            held = stack.enter_context(socket.socket())
            held.bind(("127.0.0.1", 0))
            with contextlib.suppress(OSError):
                PortEnv(port := held.getsockname()[1]).close()
                ports.append(port)
        yield ports


class PortEnv(gymnasium.Env):
    """Observes its port and the time, and is rewarded with its port. `log` lists what was built."""

    LENGTH = 4
    observation_space = gymnasium.spaces.Box(0, 2**16, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    render_mode = "rgb_array"

    def __init__(self, port, log=None):
        with contextlib.ExitStack() as stack:
            self.socket = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            self.socket.bind(("127.0.0.1", port))
            stack.pop_all()
        self.port = port
        if log is not None:
            with open(log, "a") as file:
                print(port, file=file)

    def _observe(self):
        return np.array([self.socket.getsockname()[1], self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        return self._observe(), float(self.port), self.time == self.LENGTH, False, {}

    def render(self):
        return np.full((2, 2, 3), self.port % 256, np.uint8)

    def close(self):
        self.socket.close()
