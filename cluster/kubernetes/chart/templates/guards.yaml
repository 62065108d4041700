{{- if .Values.nodes.enabled }}
# The controller puts one such Pod on each of Kiln's machines. It holds up `kubectl drain` until the
# controller has moved the sandboxes off, and deleted it.
apiVersion: v1
kind: PodTemplate
metadata:
  name: kiln-guard
  namespace: {{ quote .Release.Namespace }}
template:
  metadata:
    labels: {app.kubernetes.io/name: kiln-guard}
  spec:
    automountServiceAccountToken: false
    priorityClassName: system-node-critical
    terminationGracePeriodSeconds: 0
    imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
    tolerations: [{operator: Exists}]
    containers:
      - name: guard
        image: {{ include "kiln.image" (list . "kiln-node") | quote }}
        command: [sleep, infinity]
        resources:
          requests: {cpu: 1m, memory: 8Mi}
        {{- include "kiln.unprivileged" . | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kiln-guard
  namespace: {{ quote .Release.Namespace }}
spec:
  minAvailable: 1000000
  selector:
    matchLabels: {app.kubernetes.io/name: kiln-guard}
{{- end }}
