# One replica: it owns its models.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tuner
  namespace: weir
spec:
  replicas: 1
  serviceName: tuner
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: tuner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: tuner}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tuner
          image: weir
          args:
            - tuner
            - --listen=0.0.0.0:7703
            - --data-dir=/var/lib/weir/tuner
          env:
            - {name: WEIR_TLS_DIR, value: /etc/weir/tls}
            - {name: WEIR_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 7703}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 30
          # The kubelet's own gRPC and HTTP probes have no client certificate.
          readinessProbe:
            exec: {command: [weir, health, "127.0.0.1:7703"]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [weir, health, "127.0.0.1:7703"]}
            timeoutSeconds: 5
            periodSeconds: 20
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/weir/tls, readOnly: true}
            - {name: data, mountPath: /var/lib/weir}
      volumes:
        - name: tls
          secret: {secretName: tuner-tls, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tuner
  namespace: weir
spec:
  selector: {app.kubernetes.io/name: weir, app.kubernetes.io/component: tuner}
  ports:
    - {name: grpc, port: 7703, targetPort: grpc}
