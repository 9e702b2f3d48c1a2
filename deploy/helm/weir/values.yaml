# The defaults give what deploy/kubernetes does. Objects have fixed names, so a namespace holds one release.
# In a namespace other than `weir`, set WEIR_NAMESPACE for make-secrets and invite-nodes.

image:
  # There is no public image. Build deploy/Dockerfile, and push it to your registry.
  repository: localhost/weir
  # The default is the chart's appVersion.
  tag: ""
  # A digest, such as sha256:…, takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # These Secrets must be in the agents' namespace too.
  pullSecrets: []

# The chart makes no Secret, since Helm would keep its keys in the release's history. These are the names
# that deploy/kubernetes/make-secrets gives them.
existingSecrets:
  # It has ca.pem and ca-key.pem, with which the analyzer enrols agents.
  authority: authority
  # Each has ca.pem, cert.pem and key.pem, for the hosts SERVICE.NAMESPACE.svc and SERVICE-N.NAMESPACE.svc.
  analyzer: analyzer-tls
  monitor: monitor-tls
  planner: planner-tls
  tuner: tuner-tls
  # Only replicas need it. Its key `url` is PostgreSQL's URL, and its other keys are files in /etc/weir/store.
  store: store

# This gives what deploy/kubernetes-ha does. To change `enabled` later, see docs/kubernetes.md.
# Have Prometheus scrape every replica in one job, since only the analyzer that leads has the fleet's series.
# Kubernetes replaces a replica on a dead node only once you delete that node or taint it as out of service.
highAvailability:
  enabled: false
  # The certificates from make-secrets name up to five replicas of each service.
  replicas: 2

# Besides Weir's own, only pods in namespaces labelled weir-client=true may call the services and the agents.
# They need an identity too. For Prometheus, use the files in weir-certs/scraper, and set `server_name` to
# SERVICE.NAMESPACE.svc. For a job, issue one as docs/security.md says.
networkPolicy:
  enabled: true
  # Replicated analyzers may call this port anywhere, unless `to` lists NetworkPolicy peers.
  store:
    port: 5432
    to: []
  # More rules for the four services, such as for a collector of traces or an OpenID Connect provider.
  # Only the analyzer may look up names, so a rule for a host name needs one for DNS too.
  extraEgress: []
  extraIngress: []

# Each of the five workloads below takes these keys too:
#   nodeSelector, tolerations, affinity, priorityClassName, podAnnotations, podLabels,
#   extraArgs, extraEnv, extraVolumes and extraVolumeMounts.
# To send traces, put OTEL_EXPORTER_OTLP_ENDPOINT in extraEnv, and the collector in networkPolicy.extraEgress.
# To let pipelines use files, give the agent a volume, and --allow-path in extraArgs.

analyzer:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  # The claim holds the store. Replicas have no claim, only a cache of this size.
  # Kubernetes lets no upgrade change a claim. Without `className`, it has the default class.
  storage:
    size: 2Gi

monitor:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

planner:
  resources:
    requests: {cpu: 250m, memory: 64Mi}
    limits: {memory: 512Mi}

tuner:
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 512Mi}
  # The claim holds its models.
  storage:
    size: 1Gi

# The agents run Weir's own pipelines too, with cooperative CPU limits. Their workers need Landlock.
agent:
  enabled: true
  # Host paths need the `privileged` Pod Security profile, so the agents have a namespace of their own.
  # The default is the release's namespace with `-agents` added.
  namespace: ""
  # Uninstalling deletes a namespace that the chart has made.
  createNamespace: true
  # Agents may list and resize the pods of these namespaces, which must exist. RBAC cannot narrow that to a
  # node or to CPU, so any agent's token can read every pod's spec there, and resize its memory too.
  tuneNamespaces: []
  # Each agent keeps its key and its checkpoints here, on its node. The directory's owner is changed, so the
  # path must have `weir` in it, which keeps a slip from taking over one of the node's own.
  hostPath: /var/lib/weir-kubernetes
  nodeSelector:
    kubernetes.io/os: linux
  # The memory is for its workers too. With a CPU limit, the agent would offer only that much, to the pods
  # that it tunes too.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
