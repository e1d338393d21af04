"""Compares batches of any build, using only tensordict's own indexing."""

import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor


def assert_equal(ours, theirs, path=()):
    """Equal keys, batch sizes, dtypes and values. Ids are compared by `assert_same_episodes`."""
    if is_non_tensor(theirs):
        assert ours.tolist() == theirs.tolist(), path
    elif not is_tensor_collection(theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda m: f"{path}: {m}")
    else:
        assert ours.batch_size == theirs.batch_size, path
        if stacks := [x for x in (ours, theirs) if isinstance(x, LazyStackedTensorDict)]:
            dim = stacks[0].stack_dim
            for pair in zip(ours.unbind(dim), theirs.unbind(dim), strict=True):
                assert_equal(*pair, path)
            return
        assert type(ours) is type(theirs), path
        if is_tensorclass(theirs):
            ours, theirs = ours.to_tensordict(), theirs.to_tensordict()
        assert set(ours.keys()) == set(theirs.keys()), path
        for key in set(theirs.keys()) - {"traj_ids"}:
            assert_equal(ours.get(key), theirs.get(key), (*path, key))


def assert_same_episodes(ours, theirs):
    """One renaming takes all of these batches' ids to those batches'."""
    a, b = (
        torch.cat([batch["collector", "traj_ids"].ravel() for batch in batches]).tolist()
        for batches in (ours, theirs)
    )
    assert len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))
