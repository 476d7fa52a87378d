"""Adding stored and counted fields to a log, as the service would have supplied them."""
