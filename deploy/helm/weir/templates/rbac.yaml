{{- if .Values.agent.enabled }}
{{- $namespace := include "weir.agentsNamespace" . }}
{{- $role := printf "%s-resize-pods" .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weir.metadata" (list . "agent" $namespace) | nindent 2 }}
---
# It is never bound for the whole cluster. A namespace opts in with a RoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  {{- include "weir.labels" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
{{- range .Values.agent.tuneNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "weir.metadata" (list $ $role .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: agent, namespace: {{ quote $namespace }}}
{{- end }}
{{- end }}
