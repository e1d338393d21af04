"""What to do about an option that PPOTrainer, SACTrainer or DQNTrainer lacks."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Collection, Iterable

from rollstream.collectors.options import Settings, remedy_for
from rollstream.collectors.torchrl_options import REMEDIES
from rollstream.training.trainer import Trainer

#: Collector options that would hand the learner something other than plain rows.
REFUSED = ("policy_factory", "replay_buffer", "exploration_type", "split_trajs", "trajs_per_batch")
#: The Trainer's options that the algorithms decide themselves.
TAKEN = ("collector", "loss_module", "optimizer", "async_collection")
#: Our names, and those of Stable-Baselines3, CleanRL and TorchRL.
_SPELLINGS = {
    "total_frames": ("total_timesteps",),
    "num_envs": ("n_envs",),
    "lr": ("learning_rate", "policy_lr", "q_lr"),
    "batch_size": ("minibatch_size", "mini_batch_size", "sub_batch_size"),
    "num_epochs": ("n_epochs", "update_epochs", "ppo_epochs"),
    "lmbda": ("gae_lambda", "lam"),
    "clip_epsilon": ("clip_range", "clip_coef"),
    "entropy_coeff": ("ent_coef", "entropy_coef"),
    "clip_norm": ("max_grad_norm",),
    "hidden_sizes": ("policy_kwargs", "net_arch", "num_cells"),
    "recurrent": ("use_lstm",),
    "shared": ("share_features_extractor",),
    "init_random_frames": ("learning_starts",),
    "optim_steps_per_batch": ("gradient_steps",),
    "n_step": ("n_steps", "multi_step"),
    "prioritized": ("prioritised", "prioritized_replay"),
    "replay_buffer": ("replay_buffer_class", "replay_buffer_kwargs"),
    "target_update_interval": ("target_network_frequency",),
    "eps_init": ("exploration_initial_eps", "start_e"),
    "eps_end": ("exploration_final_eps", "end_e"),
    "annealing_num_steps": ("exploration_fraction",),
    "eval_interval": ("eval_freq",),
    "eval_episodes": ("n_eval_episodes",),
    "eval_video": ("capture_video",),
    "logger": ("tensorboard_log", "track"),
    "progress_bar": ("verbose",),
    "device": ("cuda",),
}
_ADVICE = {
    ("n_steps", "num_steps", "train_freq"): (
        "Use frames_per_batch, which counts the steps of all envs together."
    ),
    ("num_minibatches",): "Use batch_size, the number of rows in each minibatch.",
    ("env", "env_id"): "The env is the first argument, create_env_fn.",
    ("env_kwargs",): "Use collector_options={'create_env_kwargs': ...}.",
    ("callback",): "Register a hook: trainer.register_op(stage, function).",
}
_OWN_TRAINER = "Leave it out, or build a Trainer of your own."
#: Parts of the algorithms that have no option.
_FIXED = {
    *("vf_coef", "critic_coeff", "critic_coef", "clip_range_vf", "clip_vloss", "target_kl"),
    *("anneal_lr", "norm_adv", "normalize_advantage", "use_sde", "action_noise", "policy"),
    *("alpha", "alpha_init", "autotune", "target_entropy", "target_update_interval"),
}


def require_known(trainer: type, given: Iterable[str]) -> None:
    """Refuses what neither the algorithm nor `Trainer` takes, and suggests only names that work."""
    known = _keywords(trainer) | _keywords(Trainer)
    refused = {*REFUSED, *TAKEN} - _keywords(trainer)
    for name in given:
        if name not in known:
            advice = _advice(name, known.difference(refused), refused)
            raise TypeError(f"{trainer.__name__} has no option {name!r}. {advice}")


def _keywords(kind: type) -> set[str]:
    parameters = inspect.signature(kind).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def _advice(name: str, known: set[str], refused: Collection[str]) -> str:
    collectors = Settings.__annotations__.keys() - known
    for ours, theirs in _SPELLINGS.items():
        if name in theirs and ours in known:
            return f"Use {ours}."
    for names, advice in _ADVICE.items():
        if name in names:
            return advice
    if name in _FIXED or name in refused:
        return f"The algorithm decides that itself. {_OWN_TRAINER}"
    if any(name in (ours, *theirs) for ours, theirs in _SPELLINGS.items()):
        return f"This algorithm has no such setting. {_OWN_TRAINER}"
    if name in collectors:
        return f"It is the collector's: give collector_options={{{name!r}: ...}}."
    if name in REMEDIES:
        return f"Nor has its collector, which takes collector_options. {REMEDIES[name]}"
    close = difflib.get_close_matches(name, known | collectors.difference(refused), n=1)
    if close and close[0] in collectors:
        return f"Did you mean collector_options={{{close[0]!r}: ...}}?"
    return remedy_for(name, sorted(known))
