"""Unity ML-Agents scenes, over their own gRPC protocol."""
