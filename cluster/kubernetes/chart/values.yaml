# docs/kubernetes.md is the guide.

image:
  # What `make images` was given as REGISTRY and VERSION.
  registry: ""
  tag: latest
  pullSecrets: []

kiln:
  # A Secret in this namespace, whose entry "key" is an operator's key.
  keySecret: kiln-key
  # An outside node or load balancer. With nodes.enabled, leave it empty.
  url: ""
  # To trust that address: a Secret with the entry ca.crt, or the fingerprints of the nodes' keys.
  caSecret: ""
  fingerprint: ""

# The namespaces to serve. With none the controller serves all, and may read every Secret.
namespaces: []
# A namespace's tenant is its name after this.
tenantPrefix: k8s-
# The domains of the labels that a claim may add.
labelDomains: [sandbox.users.io]

controller:
  # One leads, and all route.
  replicas: 2
  resources:
    requests: {cpu: 200m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

router:
  # Set this to false only behind a proxy or a mesh that has TLS.
  tls: true

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for the Services sandbox-router-svc and kiln.
  # With none the chart makes kiln-tls, and keeps it through `helm upgrade`.
  secretName: ""

# Kiln's nodes, as a DaemonSet.
nodes:
  enabled: false
  # s3://BUCKET/PREFIX
  store: ""
  # From `kiln host new-key`, for the key in kiln.keySecret.
  operatorKeySHA256: ""
  # A Secret of variables: KILN_CLUSTER_SECRET, and the AWS_* of the store.
  envSecret: kiln-nodes
  # The machines, which need KVM and cgroup v2.
  nodeSelector:
    kilnvm.github.io/node: "true"
  tolerations:
    - {key: kilnvm.github.io/node, operator: Exists}
  # On each machine. Use XFS with reflink.
  dataDir: /var/lib/kiln
  cacheDir: /var/cache/kiln
  # The servers that answer sandboxes. The cluster's own would tell them of its Services.
  dns: [8.8.8.8, 1.1.1.1]
  # More of node.toml.
  config: ""
  # For the node alone: its VMs run outside the Pod.
  resources:
    requests: {cpu: "1", memory: 1Gi}
