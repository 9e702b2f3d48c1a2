{{- /* They select only Weir's pods, so that a release cuts off nothing else in a namespace that it shares. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $agents := include "weir.agentsNamespace" . }}
{{- $all := "{matchLabels: {app.kubernetes.io/name: weir}}" }}
{{- $analyzer := printf "{matchLabels: %s}" (include "weir.selector" "analyzer") }}
# Nothing comes in or goes out, unless a policy below allows it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" (list . "closed") | nindent 2 }}
spec:
  podSelector: {{ $all }}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" (list . "analyzer-calls-out") | nindent 2 }}
spec:
  podSelector: {{ $analyzer }}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector: {{ $all }}
      ports: [{port: grpc}]
    # Clusters differ in where their DNS is.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" (list . "from-analyzer-and-clients") | nindent 2 }}
spec:
  podSelector: {{ $all }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{ $analyzer }}
        - namespaceSelector: {matchLabels: {weir-client: "true"}}
      ports: [{port: grpc}]
{{- if .Values.highAvailability.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" (list . "analyzer-calls-store") | nindent 2 }}
spec:
  podSelector: {{ $analyzer }}
  policyTypes: [Egress]
  egress:
    - ports: [{port: {{ $policy.store.port }}}]
      {{- with $policy.store.to }}
      to: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- if or $policy.extraEgress $policy.extraIngress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" (list . "extra") | nindent 2 }}
spec:
  podSelector: {{ $all }}
  policyTypes: [Ingress, Egress]
  {{- with $policy.extraEgress }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $policy.extraIngress }}
  ingress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.agent.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" (list . "from-agents") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: weir}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [analyzer, monitor]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $agents }}}
          podSelector: {{ $all }}
      ports: [{port: grpc}]
---
# Agents may call out: to the API server, to the pods that they tune, and for sources and sinks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weir.metadata" (list . "from-agents-and-clients" $agents) | nindent 2 }}
spec:
  podSelector: {{ $all }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{ $all }}
        - namespaceSelector: {matchLabels: {weir-client: "true"}}
      ports: [{port: grpc}]
{{- end }}
{{- end }}
