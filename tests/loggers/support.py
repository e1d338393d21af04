from rollstream.loggers import Logger


class Memory(Logger):
    """Keeps what it is given, as `(iteration, env_step, values)`."""

    def __init__(self):
        self.records, self.closes = [], 0

    def log(self, values, *, iteration, env_step=None):
        assert not self.closes
        self.records.append((iteration, env_step, values))

    def close(self):
        self.closes += 1

    def series(self, name):
        return [
            (iteration, values[name]) for iteration, _, values in self.records if name in values
        ]
