"""Many replicas of the server behind one gateway."""
