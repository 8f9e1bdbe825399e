"""Records calls to disk, deletes old recordings, and reads and exports them."""
