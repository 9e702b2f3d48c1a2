"""Stand-ins for what runs on a node: the kubelet, a container runtime and the pod network."""
