#!/bin/sh
# Runs in a node's root, with the node's name, credentials and pod network in /var/node.
set -eu
name=$(cat /var/node/name)
hostname "$name"
mkdir -p /etc/cni/net.d
cp /var/node/pods.conflist /etc/cni/net.d/

containerd --config /e2e/containerd.toml &
ctr --connect-timeout 60s version
# Not exec: as PID 1, this shell reaps the containers' orphans.
/kubernetes/kubelet --config=/e2e/kubelet.yaml --kubeconfig=/var/node/kubeconfig \
    --node-ip="$(cat /var/node/address)" --node-labels="topology.kubernetes.io/zone=$name"
