"""`rollstream bench`: measures the collectors beside a bare loop."""
