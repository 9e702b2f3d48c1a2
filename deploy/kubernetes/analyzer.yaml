# One replica: it owns its store. Pipelines run on while it is away.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: analyzer
  namespace: weir
spec:
  replicas: 1
  serviceName: analyzer
  selector:
    matchLabels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: analyzer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: weir, app.kubernetes.io/component: analyzer}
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
        - name: analyzer
          image: weir
          args:
            - analyzer
            - --listen=0.0.0.0:7700
            - --data-dir=/var/lib/weir/analyzer
            - --monitor=monitor.weir.svc:7701
            - --planner=planner.weir.svc:7702
            - --tuner=tuner.weir.svc:7703
            - --ca-dir=/etc/weir/authority
          env:
            - {name: WEIR_TLS_DIR, value: /etc/weir/tls}
            - {name: WEIR_LOG_FORMAT, value: json}
          ports:
            - {name: grpc, containerPort: 7700}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          # The kubelet's own gRPC and HTTP probes have no client certificate.
          readinessProbe:
            exec: {command: [weir, health, "127.0.0.1:7700"]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [weir, health, "127.0.0.1:7700"]}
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
            - {name: authority, mountPath: /etc/weir/authority, readOnly: true}
            - {name: data, mountPath: /var/lib/weir}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: analyzer-tls, defaultMode: 0440}
        - name: authority
          secret: {secretName: authority, defaultMode: 0440}
        # For SQLite's temporary files.
        - name: scratch
          emptyDir: {sizeLimit: 1Gi}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: analyzer
  namespace: weir
spec:
  selector: {app.kubernetes.io/name: weir, app.kubernetes.io/component: analyzer}
  ports:
    - {name: grpc, port: 7700, targetPort: grpc}
