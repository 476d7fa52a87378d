"""From a file's or a request's raw values to rows of the embedding table."""
