{{- /* These are the mistakes that the schema cannot see. */}}
{{- if .Values.agent.enabled }}
{{- $agents := include "weir.agentsNamespace" . }}
{{- if eq $agents .Release.Namespace }}
{{- fail "agent.namespace must differ from the release's, since it is privileged and the release's holds the authority's key" }}
{{- end }}
{{- if gt (len $agents) 63 }}
{{- fail (printf "%s is too long for a namespace; set agent.namespace" $agents) }}
{{- end }}
{{- else if .Values.agent.tuneNamespaces }}
{{- fail "agent.tuneNamespaces needs agent.enabled" }}
{{- end }}

{{- /* The server would refuse the StatefulSets only after Helm had sent the agents to other addresses. */}}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace "analyzer" }}
{{- if ne (eq .spec.podManagementPolicy "Parallel") $.Values.highAvailability.enabled }}
{{- fail "changing highAvailability.enabled changes the store; first take a backup and delete the four services' workloads, as docs/kubernetes.md says" }}
{{- end }}
{{- end }}
