{{/* A template that takes a list gets the root context first. */}}

{{- define "weir.ports" -}}
{analyzer: 7700, monitor: 7701, planner: 7702, tuner: 7703}
{{- end }}

{{- define "weir.port" -}}
{{ get (include "weir.ports" . | fromYaml) . }}
{{- end }}

{{- define "weir.agentsNamespace" -}}
{{ .Values.agent.namespace | default (printf "%s-agents" .Release.Namespace) }}
{{- end }}

{{- define "weir.image" -}}
{{- with .Values.image -}}
image: {{ ternary (printf "%s@%s" .repository .digest) (printf "%s:%s" .repository (.tag | default $.Chart.AppVersion)) (not (empty .digest)) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{/* Takes the root, a name and, unless it is the release's, a namespace. */}}
{{- define "weir.metadata" -}}
{{- $root := first . -}}
name: {{ index . 1 | quote }}
namespace: {{ ternary (last .) $root.Release.Namespace (eq (len .) 3) | quote }}
{{ include "weir.labels" $root }}
{{- end }}

{{- define "weir.labels" -}}
labels:
  app.kubernetes.io/name: weir
  app.kubernetes.io/instance: {{ .Release.Name | quote }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "weir.selector" -}}
{app.kubernetes.io/name: weir, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* Takes the root and a service. Callers name every replica. */}}
{{- define "weir.addresses" -}}
{{- $root := first . }}
{{- $service := last . }}
{{- $rest := printf "%s.svc:%s" $root.Release.Namespace (include "weir.port" $service) }}
{{- if $root.Values.highAvailability.enabled }}
{{- range until (int $root.Values.highAvailability.replicas) }}{{ if . }},{{ end }}{{ $service }}-{{ . }}.{{ $rest }}{{ end }}
{{- else }}
{{- $service }}.{{ $rest }}
{{- end }}
{{- end }}

{{/* Takes the root and a component, and gives the start of a pod template, up to its containers. */}}
{{- define "weir.pod" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
metadata:
  labels: {{- merge (include "weir.selector" (last .) | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $own.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick $own "affinity" "nodeSelector" "priorityClassName" "tolerations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "weir.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Continues a list with the items given, if there are any. */}}
{{- define "weir.more" -}}
{{ with . }}{{ toYaml . }}{{ end }}
{{- end }}
