{{- if .Values.agent.enabled }}
{{- $namespace := include "weir.agentsNamespace" . }}
{{- if .Values.agent.createNamespace }}
# No stricter profile allows a host path. The agents meet all else that `restricted` asks, but for
# the init container that hands them their directory.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $namespace }}
  {{- include "weir.labels" . | nindent 2 }}
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "weir.metadata" (list . "agent" $namespace) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "weir.selector" "agent" }}
  template:
    {{- include "weir.pod" (list . "agent") | nindent 4 }}
      serviceAccountName: agent
      # Workers get 20 s for a last checkpoint, and calls in flight 10 s.
      terminationGracePeriodSeconds: 45
      initContainers:
        # The kubelet makes a host path as root, and `fsGroup` does not apply to it.
        - name: own-data
          {{- include "weir.image" . | nindent 10 }}
          command: [chown, "65532:65532", /var/lib/weir]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/weir}
        # Only this container sees the tokens of all nodes. It hands on its own node's.
        - name: pick-token
          {{- include "weir.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              for attempt in `seq 600`; do
                if [ -s "/etc/weir/invitations/$NODE" ]; then exec cp -f "/etc/weir/invitations/$NODE" /run/weir/token; fi
                if [ -e /var/lib/weir/agent/identity/enrolment.json ]; then exit 0; fi
                if [ "$attempt" = 1 ]; then echo "$NODE has no invitation yet; run deploy/kubernetes/invite-nodes"; fi
                sleep 1
              done
              exit 1
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 64Mi}
          {{- include "weir.confined" . | nindent 10 }}
          volumeMounts:
            - {name: invitations, mountPath: /etc/weir/invitations, readOnly: true}
            - {name: token, mountPath: /run/weir}
            - {name: data, mountPath: /var/lib/weir, readOnly: true}
      containers:
        - name: agent
          {{- include "weir.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              if [ -e /run/weir/token ]; then export WEIR_JOIN_TOKEN="`cat /run/weir/token`"; fi
              exec weir "$@"
            - sh
          args:
            - agent
            - --analyzer={{ include "weir.addresses" (list . "analyzer") }}
            - --data-dir=/var/lib/weir/agent
            # The kubelet owns the cgroups, so the agent only reads them.
            - --enforcement=cooperative
            - --allow-cgroup=/host/cgroup
            {{- if .Values.highAvailability.enabled }}
            # An agent that joined earlier would else keep the addresses that it was given, until it renews its certificate.
            - --monitor={{ include "weir.addresses" (list . "monitor") }}
            {{- end }}
            {{- include "weir.more" .Values.agent.extraArgs | nindent 12 }}
          env:
            # With this, it refuses to start under the certificate of another node.
            - name: WEIR_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: WEIR_LOG_FORMAT, value: json}
            {{- include "weir.more" .Values.agent.extraEnv | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7704}
          # A first join waits up to ten minutes for the analyzer.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
            failureThreshold: 130
          readinessProbe:
            exec: {command: [weir, health, --tls-dir=/var/lib/weir/agent/identity, "127.0.0.1:7704"]}
            timeoutSeconds: 5
          # Not `weir health`: a node that is cut off must run on when its certificate expires.
          livenessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 20
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          {{- include "weir.confined" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/weir}
            - {name: token, mountPath: /run/weir, readOnly: true}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            {{- include "weir.more" .Values.agent.extraVolumeMounts | nindent 12 }}
      volumes:
        - name: data
          hostPath: {path: {{ quote .Values.agent.hostPath }}, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: invitations
          secret: {secretName: invitations, optional: true, defaultMode: 0440}
        - name: token
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- include "weir.more" .Values.agent.extraVolumes | nindent 8 }}
{{- end }}
