"""A server for the Open Inference Protocol, over HTTP and gRPC. Reached through `ortcore.serve`."""
