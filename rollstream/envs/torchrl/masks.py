"""Makes a TorchRL env's random actions obey its masks. `rand_action` needs a transform for that."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from rollstream.common.keys import Key, unstacked
from rollstream.common.masks import draw_allowed, maskable, masks_among, warn_of_unfit_masks
from rollstream.common.optional import is_torchrl
from rollstream.common.spaces import Leaf
from rollstream.envs.torchrl.specs import TorchRLLeaf, to_space


class TorchRLMasks:
    """Call it on a TensorDict to redraw its forbidden actions."""

    def __init__(
        self, observations: Mapping[Key, TorchRLLeaf], actions: Mapping[Key, TorchRLLeaf]
    ) -> None:
        self._keys = [key for key in masks_among(observations) if key == unstacked(key)]
        self._leaves: list[Leaf] = []
        for key, entry in actions.items() if self._keys else ():
            if key == unstacked(key):
                with contextlib.suppress(TypeError):  # ragged
                    space = to_space({("action",): entry}, "action")
                    self._leaves.append(Leaf(key, space.shape or (), entry.dtype, space, ()))
        self._discrete = [
            (leaf, choices[0], is_torchrl(actions[leaf.key].spec, "OneHot"))
            for each in self._leaves
            for leaf, choices in maskable([[each]]).values()
        ]

    def __call__(self, tensordict: Any) -> None:
        if not self._keys:
            return
        values = {key: tensordict.get(key) for key in self._keys}
        batch, used = tuple(tensordict.batch_size), False
        for leaf, choices, is_one_hot in self._discrete:
            if (mask := choices.find(leaf, values, batch)) is None:
                continue
            used, given = True, tensordict.get(leaf.key)
            start = torch.as_tensor(choices.start, device=given.device)
            place = choices.fit(given, batch).int().argmax(-1) if is_one_hot else given - start
            is_allowed = mask.gather(-1, place[..., None])[..., 0]
            action = place + start
            action = torch.where(is_allowed, action, draw_allowed(mask, start, action))
            if is_one_hot:
                real = torch.as_tensor(choices.everything(), device=given.device)
                action = torch.nn.functional.one_hot(action, choices.width)[..., real]
            tensordict.set(leaf.key, action.reshape(given.shape).to(given.dtype))
        if not used:
            warn_of_unfit_masks(values, self._leaves)
