# It keeps nothing, so it may have more replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: planner
  namespace: weir
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: planner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: planner}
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
        - name: planner
          image: weir
          args:
            - planner
            - --listen=0.0.0.0:7702
          env:
            - {name: WEIR_TLS_DIR, value: /etc/weir/tls}
            - {name: WEIR_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 7702}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 30
          # The kubelet's own gRPC and HTTP probes have no client certificate.
          readinessProbe:
            exec: {command: [weir, health, "127.0.0.1:7702"]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [weir, health, "127.0.0.1:7702"]}
            timeoutSeconds: 5
            periodSeconds: 20
          resources:
            requests: {cpu: 250m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/weir/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: planner-tls, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: planner
  namespace: weir
spec:
  selector: {app.kubernetes.io/name: weir, app.kubernetes.io/component: planner}
  ports:
    - {name: grpc, port: 7702, targetPort: grpc}
