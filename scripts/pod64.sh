#!/usr/bin/env bash
# Train on a Pod64 under poprun: four instances, 16 replicas of 4 IPUs.
#
#   HOSTS=h1,h2,h3,h4 scripts/pod64.sh pretrain --data_path DIR [flags]
#   HOSTS=h1,h2,h3,h4 scripts/pod64.sh finetune --finetune WEIGHTS --data_path DIR [flags]
#   scripts/pod64.sh pretrain --compile_only      on one host, with no IPU and no data
#
# Flags go to the command, and a later --config replaces the recipe chosen here. The checkout, the
# SDK, the data and the output must be at the same paths on every host, and the output shared.
#
#   HOSTS                        the hosts, separated by commas; else only this one
#   IPUS, INSTANCES              IPUs in a replica (4), and processes (4)
#   IPUOF_VIPU_API_HOST          the V-IPU server
#   IPUOF_VIPU_API_PARTITION_ID  the partition
#   POPRUN_FLAGS                 more for poprun, quoted as in a shell:
#                                '--vipu-allocation=NAME --mpi-global-args="--mca KEY VALUE"'
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() { echo "pod64.sh: $*" >&2; exit 2; }

case ${1:-} in
  pretrain) recipe=(--config vit_base_pod64) ;;
  # The recipe's accumulation is for 4 replicas; this keeps its batch on 16.
  finetune) recipe=(--config vit_base_finetune --global_batch_size 8192) ;;
  *) fail "usage: pod64.sh pretrain|finetune --data_path DIR [flags]" ;;
esac
[ -n "${POPLAR_SDK_ENABLED:-}" ] || fail "enable the Poplar SDK first: source SDK/enable"
ipus=${IPUS:-4}
[[ $ipus =~ ^(1|2|4|8|16)$ ]] || fail "IPUS must be 1, 2, 4, 8 or 16, not $ipus."

launch=(--num-instances="${INSTANCES:-4}" --num-replicas=$((64 / ipus)) --ipus-per-replica="$ipus")
offline=
for word in "${@:2}"; do
  case $word in
    --compile_only | --compile-only) offline=yes ;;
    --config | --config=* | --gradient[_-]accumulation[_-]count* | --accum[_-]iter*)
      recipe=("${recipe[@]:0:2}") ;; # These settle the batch themselves.
  esac
done
if [ -n "$offline" ]; then
  launch+=(--offline-mode=yes)
else
  [ -n "${IPUOF_VIPU_API_HOST:-}" ] && [ -n "${IPUOF_VIPU_API_PARTITION_ID:-}" ] ||
    fail "set IPUOF_VIPU_API_HOST and IPUOF_VIPU_API_PARTITION_ID."
  launch+=(--vipu-server-host="$IPUOF_VIPU_API_HOST" --vipu-partition="$IPUOF_VIPU_API_PARTITION_ID")
  launch+=(--vipu-server-timeout=3600 --update-partition=yes --remove-partition=no)
  [ -z "${HOSTS:-}" ] || launch+=(--host="$HOSTS")
fi

passed=
for name in PATH LD_LIBRARY_PATH PYTHONPATH CPATH OPAL_PREFIX POPLAR_SDK_ENABLED \
  POPLAR_ENGINE_OPTIONS POPTORCH_CACHE_DIR POPTORCH_WAIT_FOR_IPU GLOO_SOCKET_IFNAME; do
  [ -z "${!name:-}" ] || passed+="${passed:+ }-x $name"
done
# xargs splits at spaces outside quotes, and expands nothing.
xargs true <<<"${POPRUN_FLAGS:-}" 2>/dev/null || fail "POPRUN_FLAGS has an unmatched quote."
mapfile -t more < <(xargs -r printf '%s\n' <<<"${POPRUN_FLAGS:-}")

python=$("$root/run" setup)
exec poprun "${launch[@]}" --mpi-local-args="$passed" "${more[@]}" \
  "$python" "$root/ipumae.py" "$1" "${recipe[@]}" "${@:2}"
