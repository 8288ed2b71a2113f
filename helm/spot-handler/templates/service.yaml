apiVersion: v1
kind: Service
metadata:
  name: {{ include "spot-handler.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "spot-handler.labels" . | nindent 4 }}
spec:
  # Only for finding the replicas to scrape, and one that is not ready has the most to tell.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "spot-handler.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.httpPort }}
      targetPort: http
