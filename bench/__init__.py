"""Benchmarks of this proxy beside Envoy, nginx and HAProxy. The method is in docs/performance.md."""
