#!/bin/sh
# Stands in for a quantum chemistry program: prints "length,energy" from a Morse potential like that of H2.
# Usage: energy.sh LOW HIGH POINTS INDEX
LC_ALL=C awk -v low="$1" -v high="$2" -v points="$3" -v i="$4" 'BEGIN {
    r = low + (high - low) * i / (points - 1)
    printf "%.10f,%.14f\n", r, 4.75 * (1 - exp(-1.94 * (r - 0.741))) ^ 2 - 4.75
}'
