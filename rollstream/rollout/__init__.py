"""What runs beside the envs, in a worker or in `SyncDataCollector`: the runner and its loops."""
