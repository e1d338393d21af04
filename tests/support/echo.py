"""An object for a `Pool` to host, which imports nothing heavy."""

import os
import subprocess
import time
from pathlib import Path


class Echo:
    def __init__(self, heartbeat, *held):
        self.held, self.mark = held, None

    def echo(self, value):
        return value

    def touch_on_close(self, path):
        self.mark = Path(path)

    def suspend_with(self, parent, seconds):
        """Stops the parent, the fork server and this worker, and is still busy when they go on."""
        job = f"{parent} {os.getppid()} {os.getpid()}"
        subprocess.run(f"kill -STOP {job}; sleep {seconds}; kill -CONT {job}", shell=True)
        time.sleep(0.1)

    def close(self):
        if self.mark:
            self.mark.touch()
