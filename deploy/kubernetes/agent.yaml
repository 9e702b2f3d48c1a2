apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
  namespace: weir-agents
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: agent}
    spec:
      serviceAccountName: agent
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux}
      # Workers get 20 s for a last checkpoint, and calls in flight 10 s.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a host path as root, and `fsGroup` does not apply to it.
        - name: own-data
          image: weir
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
          image: weir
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: invitations, mountPath: /etc/weir/invitations, readOnly: true}
            - {name: token, mountPath: /run/weir}
            - {name: data, mountPath: /var/lib/weir, readOnly: true}
      containers:
        - name: agent
          image: weir
          command:
            - sh
            - -ec
            - |
              if [ -e /run/weir/token ]; then export WEIR_JOIN_TOKEN="`cat /run/weir/token`"; fi
              exec weir "$@"
            - sh
          args:
            - agent
            - --analyzer=analyzer.weir.svc:7700
            - --data-dir=/var/lib/weir/agent
            # The kubelet owns the cgroups, so the agent only reads them.
            - --enforcement=cooperative
            - --allow-cgroup=/host/cgroup
          env:
            # With this, it refuses to start under the certificate of another node.
            - name: WEIR_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: WEIR_LOG_FORMAT, value: json}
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
          # No CPU limit: the agent would offer only that much, to the pods that it tunes too.
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/weir}
            - {name: token, mountPath: /run/weir, readOnly: true}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
      volumes:
        - name: data
          hostPath: {path: /var/lib/weir-kubernetes, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: invitations
          secret: {secretName: invitations, optional: true, defaultMode: 0440}
        - name: token
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
