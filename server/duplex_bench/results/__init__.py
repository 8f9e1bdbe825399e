"""The figures of a load run, and their JSON files."""
