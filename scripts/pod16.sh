#!/usr/bin/env bash
# Train on a Pod16: one process drives all 16 IPUs, so it needs no poprun.
#
#   scripts/pod16.sh pretrain --data_path DIR [flags]
#   scripts/pod16.sh finetune --finetune WEIGHTS --data_path DIR [flags]
#
# Flags go to the command, and a later --config replaces the recipe chosen here.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() { echo "pod16.sh: $*" >&2; exit 2; }

case ${1:-} in
  pretrain) recipe=vit_base_pod16 ;;
  finetune) recipe=vit_base_finetune ;;
  *) fail "usage: pod16.sh pretrain|finetune --data_path DIR [flags]" ;;
esac
[ -n "${POPLAR_SDK_ENABLED:-}" ] || fail "enable the Poplar SDK first: source SDK/enable"

exec "$root/run" "$1" --config "$recipe" "${@:2}"
