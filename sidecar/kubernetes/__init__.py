"""What `inject` and `check` know of Kubernetes manifests."""
