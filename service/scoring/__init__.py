"""A request's way through a worker's loaded versions, and keeping those up to date."""
