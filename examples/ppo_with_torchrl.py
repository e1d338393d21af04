"""Trains PPO on CartPole with TorchRL's loss and advantage. Needs the `torchrl` extra."""

import torch
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from rollstream import MultiSyncDataCollector
from rollstream.training import MiniBatches, Trainer, UpdateWeights

torch.manual_seed(0)
torch.set_num_threads(1)  # more only slow so small a network down
actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=Categorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), in_keys=["observation"])
loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True)
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)

collector = MultiSyncDataCollector(
    "CartPole-v1", actor, num_workers=2, num_envs=16, frames_per_batch=2048, seed=0
)
trainer = Trainer(
    collector=collector,
    loss_module=loss,
    optimizer=torch.optim.Adam(loss.parameters(), lr=2e-3),
    total_frames=16_384,
    num_epochs=6,
    progress_bar=False,
)


def report():
    stats = collector.stats()
    print(f"frames {stats['frames']:6}  mean return {stats['mean_return']:.1f}")


trainer.register_op("batch_process", torch.no_grad()(advantage))
trainer.register_op("post_steps", report)
MiniBatches(256).register(trainer)
UpdateWeights().register(trainer)
trainer.train()
