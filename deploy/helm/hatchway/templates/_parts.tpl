{{- define "hatchway.image" -}}
{{ required "set image, to a build of deploy/Dockerfile" .Values.image | quote }}
{{- end }}

{{- define "hatchway.control" -}}
https://{{ .Release.Name }}-control.{{ .Release.Namespace }}.svc:7400
{{- end }}

{{- define "hatchway.namespaces" -}}
{{- if not .Values.namespaces }}{{ fail "set namespaces, as in --set namespaces.sandboxes=acme" }}{{ end }}
{{- range $namespace, $tenant := .Values.namespaces }}
- {{ printf "--namespace=%s=%v" $namespace $tenant | quote }}
{{- end }}
{{- end }}

{{- define "hatchway.podSecurity" -}}
securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
# Their variables would begin with HATCHWAY_, and be taken for settings.
enableServiceLinks: false
{{- end }}

{{- define "hatchway.container" -}}
image: {{ include "hatchway.image" . }}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "hatchway.probes" -}}
readinessProbe: {httpGet: {path: /readyz, port: 9090}, periodSeconds: 1}
livenessProbe: {httpGet: {path: /healthz, port: 9090}, periodSeconds: 10}
{{- end }}

{{- define "hatchway.podEnv" -}}
- {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- end }}

{{- define "hatchway.joinFlags" -}}
- --control={{ include "hatchway.control" . }}
- --name=pod-$(POD_UID)
- --control-ca-file=/etc/hatchway/ca.pem
- --service-account-token-file=/etc/hatchway/token
- --state-dir=/var/lib/hatchway/state
- --metrics=$(POD_IP):9090
{{- end }}

{{- define "hatchway.joinVolumes" -}}
- {name: state, emptyDir: {}}
- name: identity
  projected:
    sources:
      - serviceAccountToken: {path: token, audience: hatchway}
      - configMap: {name: {{ .Values.caConfigMap }}}
{{- end }}
