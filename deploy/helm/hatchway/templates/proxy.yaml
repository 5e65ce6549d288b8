{{- $name := printf "%s-proxy" .Release.Name }}
{{- $domain := required "set domain" .Values.domain }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  annotations: {{ toJson .Values.proxy.serviceAnnotations }}
spec:
  type: {{ .Values.proxy.serviceType }}
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: https, port: 443, targetPort: 8443}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/name: {{ $name }}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: {{ .Values.proxy.replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app.kubernetes.io/name: {{ $name }}}}
  template:
    metadata: {labels: {app.kubernetes.io/name: {{ $name }}}}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.proxy.shutdownDeadlineSeconds 10 }}
      {{- include "hatchway.podSecurity" . | nindent 6 }}
      containers:
        - name: proxy
          {{- include "hatchway.container" . | nindent 10 }}
          {{- include "hatchway.probes" . | nindent 10 }}
          resources: {{ toJson .Values.proxy.resources }}
          env:
            {{- include "hatchway.podEnv" . | nindent 12 }}
          args:
            - proxy
            {{- include "hatchway.joinFlags" . | nindent 12 }}
            - --https=0.0.0.0:8443
            - --public-port=443
            - --domain={{ $domain }}
            - --cert-file=/etc/tls/tls.crt
            - --key-file=/etc/tls/tls.key
            - --shutdown-deadline={{ int .Values.proxy.shutdownDeadlineSeconds }}s
            {{- range .Values.proxy.flags }}
            - {{ quote . }}
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/hatchway}
            - {name: identity, mountPath: /etc/hatchway, readOnly: true}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
      volumes:
        {{- include "hatchway.joinVolumes" . | nindent 8 }}
        - {name: tls, secret: {secretName: {{ .Values.proxy.tlsSecret }}}}
{{- with .Values.proxy.issuer }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: {{ $name }}}
spec:
  secretName: {{ $.Values.proxy.tlsSecret }}
  dnsNames: [{{ quote $domain }}, {{ printf "*.%s" $domain | quote }}]
  issuerRef: {{ toJson . }}
{{- end }}
