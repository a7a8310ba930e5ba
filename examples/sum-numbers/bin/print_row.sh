#!/bin/sh
# print_row.sh INDEX FILE: print one row of a CSV file, counted from 0, with spaces for its commas.
sed -n "$(($1 + 1))s/,/ /gp" "$2"
