#!/bin/bash
# Trains one job on two hosts, and compares its losses with one process's.
# The hosts are network namespaces, joined by a veth pair and to nothing else. Needs root and `ip`.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
hosts=("ipumae-$$-a" "ipumae-$$-b")
work=$(mktemp -d)
pids=()

clean_up() {
    for pid in "${pids[@]}"; do kill "$pid" 2>/dev/null || true; done
    wait
    for host in "${hosts[@]}"; do ip netns delete "$host" 2>/dev/null || true; done
    rm -rf "$work"
}
trap clean_up EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip -n "${hosts[0]}" link add wire type veth peer name wire netns "${hosts[1]}"
for n in 0 1; do
    ip -n "${hosts[n]}" address add "192.0.2.$((n + 1))/24" dev wire
    ip -n "${hosts[n]}" link set wire up
    ip -n "${hosts[n]}" link set lo up
done

export OMP_NUM_THREADS=1
job=(finetune.py --config tiny_finetune --generated_data --nb_classes 10 --device cpu
    --precision fp32 --mixup 0.8 --batch_size 8 --global_batch_size 16 --print_freq 1 --timeout 120)

"$python" "${job[@]}" --output "$work/one" >/dev/null
for n in 0 1; do
    ip netns exec "${hosts[n]}" "$python" -m torch.distributed.run \
        --nnodes 2 --node_rank "$n" --nproc_per_node 1 --master_addr 192.0.2.1 --master_port 29500 \
        "${job[@]}" --output "$work/two" &
    pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid"; done
pids=()

sent=$(ip netns exec "${hosts[1]}" cat /sys/class/net/wire/statistics/tx_bytes)
echo "The second host sent $((sent / 1000000)) MB."
"$python" - "$work/one" "$work/two" <<'PYTHON'
import json, sys

one, two = (
    [x["loss"] for x in map(json.loads, open(f"{run}/metrics.jsonl")) if x["event"] == "train"]
    for run in sys.argv[1:]
)
gap = max(abs(a - b) for a, b in zip(one, two))
print(f"Over {len(two)} updates, two hosts and one process differ in loss by at most {gap:.1e}.")
sys.exit(0 if len(one) == len(two) == 20 and gap < 1e-4 else 1)
PYTHON
