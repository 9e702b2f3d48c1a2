{{- $replicated := .Values.highAvailability.enabled }}
{{- range $name, $port := include "weir.ports" . | fromYaml }}
{{- $own := get $.Values $name }}
{{- $isAnalyzer := eq $name "analyzer" }}
{{- $keepsData := has $name (list "analyzer" "tuner") }}
{{- $sharesStore := and $isAnalyzer $replicated }}
---
apiVersion: apps/v1
{{- /* Callers name every replica, so each needs a name that lasts. */}}
kind: {{ or $keepsData $replicated | ternary "StatefulSet" "Deployment" }}
metadata: {{- include "weir.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if $replicated }}
  replicas: {{ $.Values.highAvailability.replicas }}
  serviceName: {{ $name }}
  # A replica that cannot start must not hold up the others.
  podManagementPolicy: Parallel
  # In an update, agents and analyzers get this long to reach a new replica before the next one stops.
  minReadySeconds: 30
  {{- else }}
  replicas: 1
  {{- if $keepsData }}
  serviceName: {{ $name }}
  {{- else if eq $name "monitor" }}
  # Reports are in its memory, so a second behind its Service would have only some of them.
  strategy: {type: Recreate}
  {{- end }}
  {{- end }}
  selector:
    matchLabels: {{ include "weir.selector" $name }}
  template:
    {{- include "weir.pod" (list $ $name) | nindent 4 }}
      automountServiceAccountToken: false
      {{- if $replicated }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          # Replicas may share a node if every other is tainted, as during a drain.
          nodeTaintsPolicy: Honor
          labelSelector: {matchLabels: {app.kubernetes.io/name: weir}}
          matchLabelKeys: [app.kubernetes.io/component]
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: weir}}
          matchLabelKeys: [app.kubernetes.io/component]
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "weir.image" $ | nindent 10 }}
          args:
            - {{ $name }}
            - --listen=0.0.0.0:{{ $port }}
            {{- if $sharesStore }}
            - --advertise=$(POD).{{ $.Release.Namespace }}.svc:{{ $port }}
            {{- end }}
            {{- if $keepsData }}
            - --data-dir=/var/lib/weir/{{ $name }}
            {{- end }}
            {{- if $isAnalyzer }}
            {{- range list "monitor" "planner" "tuner" }}
            - --{{ . }}={{ include "weir.addresses" (list $ .) }}
            {{- end }}
            - --ca-dir=/etc/weir/authority
            {{- end }}
            {{- include "weir.more" $own.extraArgs | nindent 12 }}
          env:
            - {name: WEIR_TLS_DIR, value: /etc/weir/tls}
            - {name: WEIR_LOG_FORMAT, value: json}
            {{- if $sharesStore }}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: WEIR_STORE, valueFrom: {secretKeyRef: {name: {{ quote $.Values.existingSecrets.store }}, key: url}}}
            {{- end }}
            {{- include "weir.more" $own.extraEnv | nindent 12 }}
          ports:
            - {name: grpc, containerPort: {{ $port }}}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: {{ ternary 150 30 $isAnalyzer }}
          # The kubelet's own gRPC and HTTP probes have no client certificate.
          readinessProbe:
            exec: {command: [weir, health, "127.0.0.1:{{ $port }}"]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [weir, health, "127.0.0.1:{{ $port }}"]}
            timeoutSeconds: 5
            periodSeconds: 20
          resources: {{- toYaml $own.resources | nindent 12 }}
          {{- include "weir.confined" $ | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/weir/tls, readOnly: true}
            {{- if $keepsData }}
            - {name: data, mountPath: /var/lib/weir}
            {{- end }}
            {{- if $isAnalyzer }}
            - {name: authority, mountPath: /etc/weir/authority, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            {{- end }}
            {{- if $sharesStore }}
            - {name: store, mountPath: /etc/weir/store, readOnly: true}
            {{- end }}
            {{- include "weir.more" $own.extraVolumeMounts | nindent 12 }}
      volumes:
        - name: tls
          secret: {secretName: {{ get $.Values.existingSecrets $name | quote }}, defaultMode: 0440}
        {{- if $isAnalyzer }}
        - name: authority
          secret: {secretName: {{ quote $.Values.existingSecrets.authority }}, defaultMode: 0440}
        # For SQLite's temporary files.
        - name: scratch
          emptyDir: {sizeLimit: 1Gi}
        {{- end }}
        {{- if $sharesStore }}
        - name: store
          secret: {secretName: {{ quote $.Values.existingSecrets.store }}, defaultMode: 0440}
        # The data directory is only a cache, so no disk ties an analyzer to a zone.
        - name: data
          emptyDir: {sizeLimit: {{ $own.storage.size }}}
        {{- end }}
        {{- include "weir.more" $own.extraVolumes | nindent 8 }}
  {{- if and $keepsData (not $sharesStore) }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- if hasKey $own.storage "className" }}
        storageClassName: {{ quote $own.storage.className }}
        {{- end }}
        resources:
          requests: {storage: {{ $own.storage.size }}}
  {{- end }}
{{- if $replicated }}
---
# A drain takes one replica of a service at a time, and is not held up by one that is broken.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "weir.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "weir.selector" $name }}
{{- end }}
{{- end }}
