# One replica: reports are in its memory, so a second behind this Service would have only some of them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: monitor
  namespace: weir
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: monitor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: monitor}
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
        - name: monitor
          image: weir
          args:
            - monitor
            - --listen=0.0.0.0:7701
          env:
            - {name: WEIR_TLS_DIR, value: /etc/weir/tls}
            - {name: WEIR_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 7701}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 30
          # The kubelet's own gRPC and HTTP probes have no client certificate.
          readinessProbe:
            exec: {command: [weir, health, "127.0.0.1:7701"]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [weir, health, "127.0.0.1:7701"]}
            timeoutSeconds: 5
            periodSeconds: 20
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/weir/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: monitor-tls, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: monitor
  namespace: weir
spec:
  selector: {app.kubernetes.io/name: weir, app.kubernetes.io/component: monitor}
  ports:
    - {name: grpc, port: 7701, targetPort: grpc}
