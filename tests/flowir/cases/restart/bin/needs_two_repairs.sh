#!/bin/sh
touch repairs.txt
n=$(grep -c . repairs.txt)
echo "repairs seen $n"
test "$n" -ge 2
