"""The store: its paths, its versions, which of them serve, and its jobs."""
