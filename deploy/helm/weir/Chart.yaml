apiVersion: v2
name: weir
description: Weir's four services, and an agent on each node, which runs pipelines and tunes the CPU limits of pods.
type: application
version: 0.1.0
appVersion: 0.1.0
# Replicas are spread with `matchLabelKeys`, which came with this release. Tuning pods takes 1.33.
kubeVersion: ">=1.27.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
