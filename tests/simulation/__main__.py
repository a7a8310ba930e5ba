"""`python tests/simulation 10000` runs that many schedules; a second number is the first seed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)
    from simulation.world import simulate

    count, first = (*map(int, sys.argv[1:]), 0)[:2]
    print(f"{count} schedules passed, with these faults: {dict(simulate(range(first, first + count)))}")
