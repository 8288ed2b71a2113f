{{- if include "spot-handler.perNode" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "spot-handler.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "spot-handler.labels" . | nindent 4 }}
spec:
  updateStrategy:
    {{- toYaml .Values.daemonSet.updateStrategy | nindent 4 }}
  selector:
    matchLabels:
      {{- include "spot-handler.selector" . | nindent 6 }}
  template:
    {{- include "spot-handler.pod" . | nindent 4 }}
{{- end }}
