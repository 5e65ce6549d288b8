# Built from deploy/Dockerfile, and pushed to a registry of yours.
image: ""
# Sandboxes are reached at <port>-<id>.<domain>.
domain: ""
# Each namespace that holds sandboxes' pods, and the tenant that it belongs to, as in `{sandboxes: acme}`.
namespaces: {}

control:
  replicas: 2
  # A Secret with `database` (a PostgreSQL URL), `secret` and `operator.key`.
  secret: hatchway-control
  resources: {requests: {cpu: 100m, memory: 128Mi}}

proxy:
  replicas: 2
  # A TLS Secret for the domain and *.domain. With `issuer`, cert-manager is asked to keep it.
  tlsSecret: hatchway-tls
  issuer: {}  # as in {kind: ClusterIssuer, name: letsencrypt}
  serviceType: LoadBalancer
  serviceAnnotations: {}
  # How long a proxy that is stopped may take to finish its streams.
  shutdownDeadlineSeconds: 600
  # More flags, as in [--load-balancer=10.0.0.0/8, --proxy-protocol].
  flags: []
  resources: {requests: {cpu: "1", memory: 256Mi}}

kube:
  # A Secret whose `key` is an orchestrator's API key.
  secret: hatchway-orchestrator

# A ConfigMap with control's `ca.pem`, in this namespace and in each of `namespaces`.
caConfigMap: hatchway-ca

example:
  # One of `namespaces`, to be given the pod in templates/example.yaml.
  namespace: ""
