"""`rollstream collect`: records episodes as a Minari dataset."""
