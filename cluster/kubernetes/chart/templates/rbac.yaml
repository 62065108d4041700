{{- define "kiln.servedRules" -}}
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes/status], verbs: [update]}
- {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxclaims], verbs: [list, watch, delete]}
- {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxtemplates, sandboxwarmpools], verbs: [get, list, watch]}
- {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxclaims/status, sandboxclaims/finalizers, sandboxwarmpools/status], verbs: [update]}
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [configmaps], verbs: [get]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
{{- end }}

{{- define "kiln.clusterRules" -}}
- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- if .Values.nodes.enabled }}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
{{- end }}
{{- end }}

{{- define "kiln.homeRules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kiln-controller], verbs: [get, update]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- if .Values.nodes.enabled }}
- {apiGroups: [""], resources: [pods], verbs: [list, create, patch, delete]}
- {apiGroups: [""], resources: [podtemplates], resourceNames: [kiln-guard], verbs: [get]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
{{- end }}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: kiln-controller
  namespace: {{ quote .Release.Namespace }}

{{- $name := include "kiln.wideName" . }}
{{- include "kiln.role" (list . $name "" (include "kiln.clusterRules" .)) }}
{{- include "kiln.role" (list . "kiln-controller" .Release.Namespace (include "kiln.homeRules" .)) }}
{{- range .Values.namespaces | default (list "") }}
{{- include "kiln.role" (list $ (print $name "-sandboxes") . (include "kiln.servedRules" $)) }}
{{- end }}
---
# What a client needs. Bind it in the client's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kiln-sandbox-user
rules:
  - {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxclaims], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get, list, watch, patch]}
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes/exec], verbs: [create]}
