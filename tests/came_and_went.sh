#!/usr/bin/env bash
# Checks from a journal that training committed a step with a remedy, later did without it, and never waited.
# Usage: came_and_went.sh <remedy> <journal>
set -euo pipefail
awk -v remedy="$1" '
  /"event":"fault"/ && /"move":"wait"/ { waited = 1 }
  /"event":"end"/ && /"name":"train"/ && /"status":"ok"/ {
    in_force = $0 ~ "\"remedies\":[{][^}]*\"" remedy "\":"
    came = came || in_force
  }
  END {
    problem = !came ? "never came" : in_force ? "never went" : waited ? "did not spare the run a wait" : ""
    if (problem) print FILENAME ": " remedy " " problem
    exit problem != ""
  }' "$2"
