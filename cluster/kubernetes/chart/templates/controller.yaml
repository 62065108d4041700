{{- $ca := ternary (include "kiln.tlsSecret" .) .Values.kiln.caSecret .Values.nodes.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kiln-controller
  namespace: {{ quote .Release.Namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: kiln-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kiln-controller, app: sandbox-router}
    spec:
      serviceAccountName: kiln-controller
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kiln-controller}
      containers:
        - name: controller
          image: {{ include "kiln.image" (list . "kiln-controller") | quote }}
          args:
            - {{ print "--home=" .Release.Namespace | quote }}
            - {{ print "--namespaces=" (join "," .Values.namespaces) | quote }}
            - {{ print "--tenant-prefix=" .Values.tenantPrefix | quote }}
            - {{ print "--label-domains=" (join "," .Values.labelDomains) | quote }}
            - {{ ternary "--router-tls=/etc/kiln/tls" "--router-plain-http" .Values.router.tls }}
            {{- if .Values.nodes.enabled }}
            - --guard-template=kiln-guard
            {{- end }}
          env:
            - name: KILN_URL
              {{- if .Values.nodes.enabled }}
              value: https://kiln.{{ .Release.Namespace }}.svc:7070
              {{- else }}
              value: {{ required "set kiln.url to a node's address, or nodes.enabled to true" .Values.kiln.url | quote }}
              {{- end }}
            - name: KILN_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.kiln.keySecret }}, key: key}
            {{- if $ca }}
            - {name: KILN_CA_FILE, value: /etc/kiln/ca/ca.crt}
            {{- end }}
            {{- with .Values.kiln.fingerprint }}
            - {name: KILN_FINGERPRINT, value: {{ quote . }}}
            {{- end }}
          ports:
            - {name: router, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
            - {name: health, containerPort: 8082}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
          resources: {{ toJson .Values.controller.resources }}
          {{- include "kiln.unprivileged" . | nindent 10 }}
          volumeMounts:
            {{- if .Values.router.tls }}
            - {name: tls, mountPath: /etc/kiln/tls, readOnly: true}
            {{- end }}
            {{- if $ca }}
            - {name: ca, mountPath: /etc/kiln/ca, readOnly: true}
            {{- end }}
      volumes:
        {{- if .Values.router.tls }}
        - name: tls
          secret: {secretName: {{ include "kiln.tlsSecret" . | quote }}}
        {{- end }}
        {{- if $ca }}
        - name: ca
          secret: {secretName: {{ quote $ca }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: sandbox-router-svc
  namespace: {{ quote .Release.Namespace }}
spec:
  selector: {app.kubernetes.io/name: kiln-controller}
  ports:
    - {name: router, port: 8080, targetPort: router}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kiln-controller
  namespace: {{ quote .Release.Namespace }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kiln-controller}
