"""What a worker records about its traffic, and how all workers' records are added up."""
