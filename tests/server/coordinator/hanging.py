"""For a worker's process to import, which must be quick."""

import signal


def hang_the_second_time(folder):
    (folder / str(starts := len(list(folder.iterdir())))).touch()
    if starts == 1:
        signal.pause()
