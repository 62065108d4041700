{{- define "kiln.image" -}}
{{- $image := (index . 0).Values.image -}}
{{ with $image.registry }}{{ . }}/{{ end }}{{ index . 1 }}:{{ $image.tag }}
{{- end }}

{{- define "kiln.tlsSecret" -}}
{{ .Values.tls.secretName | default "kiln-tls" }}
{{- end }}

{{/* For what has no namespace, or stands in another. */}}
{{- define "kiln.wideName" -}}
kiln-controller-{{ .Release.Namespace }}
{{- end }}

{{- define "kiln.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A role and its binding to the controller. It takes the root, a name, a namespace or "", and rules. */}}
{{- define "kiln.role" }}
{{- $namespace := index . 2 }}
{{- $kind := ternary "Role" "ClusterRole" (ne $namespace "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ index . 1 }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
rules:
{{ index . 3 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ index . 1 }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: kiln-controller, namespace: {{ quote (index . 0).Release.Namespace }}}
{{- end }}
