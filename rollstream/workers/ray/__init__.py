"""Workers on a Ray cluster. Ray is imported only when this backend is chosen."""
