#!/bin/sh
# below.sh NUMBER LIMIT ITERATION. The second iteration waits while the file `hold` is in the launch folder.
while [ "$3" = 1 ] && [ -e "$INSTANCE_DIR/../hold" ]; do touch "$INSTANCE_DIR/../held"; sleep 0.05; done
if [ "$1" -lt "$2" ]; then echo True; else echo False; fi > again.txt
