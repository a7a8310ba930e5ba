import os
import time


def hold(folder):
    """Wait while the file `hold` is in the launch folder, so that the head can be killed meanwhile."""
    while os.path.exists(f"{folder}/hold"):
        open(f"{folder}/held", "w").close()
        time.sleep(0.05)
