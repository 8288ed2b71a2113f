{{- $settings := .Values.settings | default dict }}
{{- $volumes := ne (toString $settings.waitForVolumes) "false" }}
{{- $deletes := eq (toString $settings.whenDown) "delete" }}
{{- if and .Values.rbac.create (or $settings.surge $volumes $deletes) }}
{{- $name := printf "%s-traffic" (include "spot-handler.fullname" .) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "spot-handler.labels" . | nindent 4 }}
    app.kubernetes.io/component: traffic
rules:
  {{- if $settings.surge }}
  # The admission policy named surge confines this to moving one label.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [deployments, replicasets]
    verbs: [get]
  {{- end }}
  {{- if or $settings.surge $volumes }}
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  {{- end }}
  {{- if $volumes }}
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list, watch]
  {{- end }}
  {{- if $deletes }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "spot-handler.labels" . | nindent 4 }}
    app.kubernetes.io/component: traffic
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "spot-handler.serviceAccount" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
