{{- $name := printf "%s-kube" .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}}
{{- range $namespace, $_ := .Values.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ $namespace }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: {{ $name }}}}
  template:
    metadata: {labels: {app.kubernetes.io/name: {{ $name }}}}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "hatchway.podSecurity" . | nindent 6 }}
      containers:
        - name: kube
          {{- include "hatchway.container" . | nindent 10 }}
          {{- include "hatchway.probes" . | nindent 10 }}
          resources: {requests: {cpu: 50m, memory: 64Mi}}
          env:
            {{- include "hatchway.podEnv" . | nindent 12 }}
          args:
            - kube
            - --name=pod-$(POD_UID)
            - --control={{ include "hatchway.control" . }}
            - --control-ca-file=/etc/hatchway/ca.pem
            - --api-key-file=/etc/hatchway/key
            - --metrics=$(POD_IP):9090
            {{- include "hatchway.namespaces" . | indent 12 }}
          volumeMounts:
            - {name: identity, mountPath: /etc/hatchway, readOnly: true}
      volumes:
        - name: identity
          projected:
            sources:
              - secret: {name: {{ .Values.kube.secret }}}
              - configMap: {name: {{ .Values.caConfigMap }}}
