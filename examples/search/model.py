"""Stands in for a model, its training and an optimiser. The best learning rate is 0.01."""

import json
import math
import time


def load(path):
    return json.loads(path.read_text()) if path.exists() else {"epoch": 0, "loss": 10.0}


def save(state, path):
    """A preemption may come at any moment, so the file is replaced whole."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(state))
    draft.replace(path)


def train_epoch(state, rate):
    time.sleep(0.05)
    floor = 0.1 + (math.log10(rate) + 2) ** 2
    return {"epoch": state["epoch"] + 1, "loss": (state["loss"] + floor) / 2}


def propose(losses, rng):
    """A rate near the best one so far. `losses` are by rate."""
    if not losses:
        return 10 ** rng.uniform(-5, 0)
    return min(losses, key=losses.get) * 10 ** rng.gauss(0, 2 / math.sqrt(len(losses)))
