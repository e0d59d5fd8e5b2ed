"""Routes, and the policy that each one has."""
