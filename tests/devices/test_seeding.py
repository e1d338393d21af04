"""How seeding treats CUDA's generators, with a CPU generator standing in for them."""

import pytest
import torch

from rollstream.common.seeding import PrivateRNGs, seed_rngs


class LazyCuda:
    """Like torch.cuda, it keeps the last seed that it is given before it is initialised."""

    def __init__(self):
        self.generator, self.initialized, self.queued = torch.Generator(), False, 0

    def is_initialized(self):
        return self.initialized

    def manual_seed_all(self, seed):
        self.queued = seed
        if self.initialized:
            self.generator.manual_seed(seed)

    def get_rng_state_all(self):
        return [self.generator.get_state()]

    def set_rng_state_all(self, states):
        for state in states:
            self.generator.set_state(state)

    def draw(self):
        if not self.initialized:
            self.initialized = True
            self.generator.manual_seed(self.queued)
        return float(torch.rand((), generator=self.generator))


@pytest.fixture
def cuda(monkeypatch):
    cuda = LazyCuda()
    for name in ("is_initialized", "manual_seed_all", "get_rng_state_all", "set_rng_state_all"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.cuda, "default_generators", (cuda.generator,))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    return cuda


def test_a_worker_is_seeded_before_it_uses_cuda(cuda):
    seed_rngs(1)
    assert not cuda.initialized
    first = cuda.draw()
    seed_rngs(1)
    assert cuda.draw() == first
    seed_rngs(2)
    assert cuda.draw() != first


@pytest.mark.parametrize("used_before", [True, False])
def test_private_rngs_spare_the_users(cuda, used_before):
    untouched, streams = LazyCuda(), PrivateRNGs()
    for each in (cuda, untouched):
        each.manual_seed_all(7)
        if used_before:
            each.draw()
    drawn = []
    for batch in range(3):
        with streams.active():
            if batch == 0:
                seed_rngs(1)
            drawn.append(cuda.draw())
        assert cuda.draw() == untouched.draw()
    assert len(set(drawn)) == 3
