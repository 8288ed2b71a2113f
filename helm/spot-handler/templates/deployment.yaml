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
    metadata:
      labels:
        {{- merge (include "spot-handler.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- /* The role is injected when a pod is created, so a new role needs new pods. */}}
      {{- $role := ternary (dict) (dict "checksum/role" (sha256sum .Values.aws.roleArn)) (empty .Values.aws.roleArn) }}
      {{- with merge $role .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "spot-handler.serviceAccount" . }}
      automountServiceAccountToken: true
      # The Service's own links would be SPOT_HANDLER_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- include "spot-handler.tolerations" . | nindent 8 }}
      affinity:
        {{- .Values.affinity | default (include "spot-handler.affinity" . | fromYaml) | toYaml | nindent 8 }}
      topologySpreadConstraints:
        {{- .Values.topologySpreadConstraints | default (include "spot-handler.spread" . | fromYamlArray) | toYaml | nindent 8 }}
      containers:
        - name: spot-handler
          image: {{ include "spot-handler.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            {{- include "spot-handler.environment" . | trim | nindent 12 }}
          {{- with .Values.extraEnvFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.httpPort }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # Slow to give up: a restart in the middle of a storm costs more than a late answer.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # A refusal to start then shows in `kubectl describe pod`.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
      {{- $mounts := .Values.extraVolumeMounts }}
      {{- $volumes := .Values.extraVolumes }}
      {{- with .Values.caBundle.configMap }}
      {{- $items := list (dict "key" $.Values.caBundle.key "path" "ca.crt") }}
      {{- $mounts = append $mounts (dict "name" "ca" "mountPath" "/etc/spot-handler/ca" "readOnly" true) }}
      {{- $volumes = append $volumes (dict "name" "ca" "configMap" (dict "name" . "items" $items)) }}
      {{- end }}
          {{- with $mounts }}
          volumeMounts:
            {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with $volumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
