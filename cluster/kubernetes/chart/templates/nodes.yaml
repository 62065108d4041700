{{- define "kiln.nodeConfig" -}}
{{- $config := .Values.nodes.config }}
{{- if not (regexMatch `(?m)^\s*\[egress\]` $config) }}
{{- $config = print $config "\n[egress]" }}
{{- end -}}
vmm = "firecracker"
firecracker = "/usr/lib/kiln/firecracker"
kernel = "/usr/lib/kiln/vmlinux"
listen = ":7070"
store = {{ required "set nodes.store to s3://BUCKET/PREFIX" .Values.nodes.store | toJson }}
operator_key_sha256 = {{ required "set nodes.operatorKeySHA256, from `kiln host new-key`" .Values.nodes.operatorKeySHA256 | toJson }}
tls.certificate = "/etc/kiln/tls/tls.crt"
tls.key = "/etc/kiln/tls/tls.key"
{{ regexReplaceAllLiteral `(?m)^\s*\[egress\]` $config (print "[egress]\ndns = " (toJson .Values.nodes.dns)) }}
{{- end }}

{{- if .Values.nodes.enabled }}
apiVersion: v1
kind: Secret
metadata:
  name: kiln-node-config
  namespace: {{ quote .Release.Namespace }}
data:
  node.toml: {{ include "kiln.nodeConfig" . | b64enc }}
---
# A VM outlives the Pod that started it. Its process is in the machine's PID namespace, its cgroup is
# outside the Pod's, and its files are on the machine. The next Pod takes it over.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kiln-node
  namespace: {{ quote .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kiln-node}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kiln-node}
      annotations:
        kilnvm.github.io/config: {{ include "kiln.nodeConfig" . | sha256sum | quote }}
    spec:
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 900
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodes.nodeSelector }}
      tolerations: {{ toJson .Values.nodes.tolerations }}
      containers:
        - name: node
          image: {{ include "kiln.image" (list . "kiln-node") | quote }}
          args:
            - node
            - --config=/etc/kiln/config/node.toml
            - --gossip=:7946
            - --advertise=$(HOST_IP)
            - --join=kiln-nodes.{{ .Release.Namespace }}.svc
            - --label=machine=$(MACHINE)
          envFrom:
            - secretRef: {name: {{ quote .Values.nodes.envSecret }}}
          env:
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: MACHINE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: api, containerPort: 7070}
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: HTTPS}
            periodSeconds: 2
          resources: {{ toJson .Values.nodes.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: data, mountPath: /var/lib/kiln}
            - {name: cache, mountPath: /var/cache/kiln}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: cgroup-v2, mountPath: /run/cgroup-v2, readOnly: true}
            - {name: config, mountPath: /etc/kiln/config, readOnly: true}
            - {name: tls, mountPath: /etc/kiln/tls, readOnly: true}
      volumes:
        - {name: data, hostPath: {path: {{ quote .Values.nodes.dataDir }}, type: DirectoryOrCreate}}
        - {name: cache, hostPath: {path: {{ quote .Values.nodes.cacheDir }}, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # Under cgroup v1 the VMs would end with the Pod. This file is not there then, so it does not start.
        - {name: cgroup-v2, hostPath: {path: /sys/fs/cgroup/cgroup.controllers, type: File}}
        - {name: config, secret: {secretName: kiln-node-config}}
        - {name: tls, secret: {secretName: {{ include "kiln.tlsSecret" . | quote }}}}
---
apiVersion: v1
kind: Service
metadata:
  name: kiln-nodes
  namespace: {{ quote .Release.Namespace }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kiln-node}
  ports:
    - {name: gossip, port: 7946}
---
apiVersion: v1
kind: Service
metadata:
  name: kiln
  namespace: {{ quote .Release.Namespace }}
spec:
  selector: {app.kubernetes.io/name: kiln-node}
  ports:
    - {name: api, port: 7070, targetPort: api}
{{- end }}
