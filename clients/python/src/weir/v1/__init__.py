"""The messages of Weir's gRPC API, generated when the package is built."""
