#!/bin/sh
# add.sh NUMBER...: print their sum.
total=0
for number in "$@"; do total=$((total + number)); done
echo "$total"
