{{- if not (include "spot-handler.perNode" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "spot-handler.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "spot-handler.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- /* Helm merges the default rollingUpdate in, and Kubernetes refuses it beside Recreate. */}}
    {{- toYaml (ternary (pick .Values.strategy "type") .Values.strategy (eq .Values.strategy.type "Recreate")) | nindent 4 }}
  selector:
    matchLabels:
      {{- include "spot-handler.selector" . | nindent 6 }}
  template:
    {{- include "spot-handler.pod" . | nindent 4 }}
{{- end }}
