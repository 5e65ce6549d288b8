{{- $name := printf "%s-control" .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ .Release.Namespace }}-{{ $name }}}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ .Release.Namespace }}-{{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Namespace }}-{{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: https, port: 7400}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: {{ .Values.control.replicas }}
  selector: {matchLabels: {app.kubernetes.io/name: {{ $name }}}}
  template:
    metadata: {labels: {app.kubernetes.io/name: {{ $name }}}}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "hatchway.podSecurity" . | nindent 6 }}
      containers:
        - name: control
          {{- include "hatchway.container" . | nindent 10 }}
          {{- include "hatchway.probes" . | nindent 10 }}
          resources: {{ toJson .Values.control.resources }}
          env:
            {{- include "hatchway.podEnv" . | nindent 12 }}
            - {name: HATCHWAY_DATABASE, valueFrom: {secretKeyRef: {name: {{ .Values.control.secret }}, key: database}}}
          args:
            - control
            - --listen=0.0.0.0:7400
            - --metrics=$(POD_IP):9090
            - --host-name={{ $name }}.{{ .Release.Namespace }}.svc
            - --state-dir=/var/lib/hatchway/state
            - --secret-file=/etc/hatchway/secret
            - --operator-key-file=/etc/hatchway/operator.key
            - --proxy-service-account={{ .Release.Namespace }}:{{ .Release.Name }}-proxy
            {{- include "hatchway.namespaces" . | indent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/hatchway}
            - {name: secret, mountPath: /etc/hatchway, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: secret, secret: {secretName: {{ .Values.control.secret }}}}
