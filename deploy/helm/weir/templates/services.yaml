{{- range $name, $port := include "weir.ports" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata: {{- include "weir.metadata" (list $ $name) | nindent 2 }}
spec:
  selector: {{ include "weir.selector" $name }}
  ports: [{name: grpc, port: {{ $port }}, targetPort: grpc}]
{{- if $.Values.highAvailability.enabled }}
{{- range until (int $.Values.highAvailability.replicas) }}
---
# This address stays when the replica's pod is replaced. It leads to a pod that is not ready too, since an
# analyzer can take the lead before its first probe.
apiVersion: v1
kind: Service
metadata: {{- include "weir.metadata" (list $ (printf "%s-%d" $name .)) | nindent 2 }}
spec:
  selector: {statefulset.kubernetes.io/pod-name: {{ $name }}-{{ . }}}
  publishNotReadyAddresses: true
  ports: [{name: grpc, port: {{ $port }}, targetPort: grpc}]
{{- end }}
{{- end }}
{{- end }}
