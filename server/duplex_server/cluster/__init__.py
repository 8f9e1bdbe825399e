"""Many replicas of the server behind one door. docs/cluster.md has the design."""
