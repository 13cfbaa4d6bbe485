"""`serve`: a model behind an HTTP API. Every module but `client` and `limits` needs the `serve` extra."""
