#!/bin/sh
if [ -f checkpoint ]; then echo resumed; touch finished; else echo started; touch checkpoint; fi
