"""TorchRL's collector options that rollstream lacks, and what to do instead."""

_GROUPS = {
    ("return_same_td", "use_buffers"): (
        "Leave it out: workers always fill preallocated memory, and each batch is yours to keep."
    ),
    ("weight_updater", "weight_sync_schemes", "weight_recv_schemes"): (
        "Leave it out, and call update_policy_weights_(), with explicit weights if need be."
    ),
    ("num_threads", "num_sub_threads"): (
        "Workers use one thread each: add workers, or call torch.set_num_threads in the factory."
    ),
    ("extend_buffer", "replay_write_mode", "trajs_per_write", "local_init_rb"): (
        "Leave it out: replay_buffer is extended with each batch, flattened. For whole episodes, "
        "add trajs_per_batch."
    ),
    ("sync", "collector_class"): (
        "Choose the class instead: MultiSyncDataCollector or MultiaSyncDataCollector."
    ),
    ("num_collectors",): "Use num_workers, on MultiSyncDataCollector or MultiaSyncDataCollector.",
    ("interruptor",): "Use preemptive_threshold on MultiSyncDataCollector.",
    ("track_traj_ids",): "Leave it out: ('collector', 'traj_ids') is always stored.",
    ("traj_format",): "Episodes come padded; batch[batch['collector', 'mask']] joins them.",
    ("worker_idx",): "Use create_env_kwargs, with one dict a worker, to tell workers apart.",
    ("init_fn",): "Do that work in create_env_fn or policy_factory, which run in the worker.",
    ("auto_register_policy_transforms",): "Leave it out: recurrent state needs no set-up.",
    ("pre_collect_hook", "post_collect_hook"): "Use postproc, or the body of your loop.",
    ("compact_obs",): "Use postproc to drop ('next', 'observation').",
}

REMEDIES = {name: remedy for names, remedy in _GROUPS.items() for name in names}
