#!/usr/bin/env bash
# torchrun, with every rank's model fused:  launch/torchrun.sh --nproc-per-node 2 script.py args
# `exec` hands signals and the exit status straight through.
exec "${PYTHON:-python3}" -m liger_dist run "$@"
