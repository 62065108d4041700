{{- if and (not .Values.tls.secretName) (or .Values.router.tls .Values.nodes.enabled) }}
apiVersion: v1
kind: Secret
metadata:
  name: kiln-tls
  namespace: {{ quote .Release.Namespace }}
type: kubernetes.io/tls
data:
{{- with (lookup "v1" "Secret" .Release.Namespace "kiln-tls").data }}
  {{- toYaml . | nindent 2 }}
{{- else }}
  {{- /* localhost is for kubectl port-forward. */}}
  {{- $names := list "localhost" }}
  {{- range list "sandbox-router-svc" "kiln" }}
  {{- $service := printf "%s.%s" . $.Release.Namespace }}
  {{- $names = concat $names (list $service (print $service ".svc") (print $service ".svc.cluster.local")) }}
  {{- end }}
  {{- $ca := genCA "Kiln's chart" 3650 }}
  {{- $pair := genSignedCert "kiln" (list "127.0.0.1") $names 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $pair.Cert }}
  tls.key: {{ b64enc $pair.Key }}
{{- end }}
{{- end }}
