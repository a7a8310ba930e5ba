#!/usr/bin/env python3
"""make_rows.py COUNT [SEED]: write COUNT pairs of numbers from 0 to 10 to rows.csv."""

import random
import sys

count, *seed = map(int, sys.argv[1:])
dice = random.Random(*seed)
with open("rows.csv", "w") as rows:
    for _ in range(count):
        print(dice.randrange(11), dice.randrange(11), sep=",", file=rows)
