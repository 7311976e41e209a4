apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509: {clientCAFile: /var/node/ca.crt}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock

# The kubelet fails rather than change a kernel setting, and it manages no firewall.
protectKernelDefaults: true
makeIPTablesUtilChains: false
hairpinMode: none
resolvConf: ""
oomScoreAdj: 0
failSwapOn: false

# Containers get their limits, but the node reserves nothing.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []

# The machine's memory and disk are not the node's to guard, and an image that is removed cannot be pulled again.
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
