"""`rollstream plot`: draws and compares learning curves."""
