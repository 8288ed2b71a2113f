{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicas) 1) (not (include "spot-handler.perNode" .)) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "spot-handler.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "spot-handler.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  # A handler that cannot become ready must not hold up a drain as well.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "spot-handler.selector" . | nindent 6 }}
{{- end }}
