"""The one path to an upstream, for every protocol: clusters, connections, attempts and late replies."""
