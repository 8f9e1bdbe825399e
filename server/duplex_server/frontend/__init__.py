"""Front ends: the processes that hold client connections and run whole calls."""
